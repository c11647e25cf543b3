"""A tiny soak, and its verdicts."""

import anygpu
from benchmarks import soak
from tests import tested
from tests.processes import programs

MIB = 1 << 20


def test_a_short_soak_checks_every_model(capsys):
    assert soak.main(["--device", tested.name(), "--runs", "80", "--threads", "4"]) == 0
    summary = capsys.readouterr().out
    assert "80 runs on 4 threads" in summary and "and 0 were wrong" in summary
    assert all(f" {name}" in summary for name in soak.SUBJECTS)


def test_a_wrong_result_fails_it_and_the_cap_ends_it(monkeypatch, capsys):
    run = anygpu.Session.run
    monkeypatch.setattr(anygpu.Session, "run", lambda *x: {"y": run(*x)["y"] * 1.001})
    arguments = ["--device", tested.name(), "--threads", "1", "--models", "control"]
    assert soak.main([*arguments, "--seconds", "0.1"]) == 1
    assert "control is wrong by 0.001" in capsys.readouterr().out


def test_memory_may_grow_only_during_the_warm_up():
    def samples(memory):
        return [soak.Sample(runs, 0, {"Host": memory(runs)}) for runs in range(0, 100_001, 1000)]

    assert soak.report_memory(samples(lambda runs: 300 * MIB + 5000 * min(runs, 30_000)))
    assert not soak.report_memory(samples(lambda runs: 300 * MIB + 250 * runs))


def test_one_stuck_thread_ends_it_with_the_stacks():
    program = """
        import time
        from benchmarks import soak

        def work(self, number, tally):
            while number:
                tally.runs += 1
            time.sleep(600)

        soak.Soak.work, soak.STALL_SECONDS = work, 1
        soak.soak(soak.Soak(None, [], 1), 2, 600, dict)
    """
    status, _, err = programs.run(program)
    assert status == 1 and "Timeout" in err and " in work" in err
