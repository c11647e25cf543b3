"""Ctrl-C comes soon, and leaves the session and the device usable."""

import gc
import inspect
import itertools
import shutil
import signal
import sys
import threading

import numpy as np
import pytest

import anygpu
from anygpu import threads
from anygpu.backends import slang
from anygpu.module import file
from tests.images.models import parse
from tests.processes import programs

SUMMING = parse("(float[n] x, float[n] sum) => (float[n] sum2)", "sum2 = Add(sum, x)")


def interrupted(work, moment):
    """Whether it got as far. Python delivers signals as a function starts, and after one in C."""
    moments = itertools.count()

    def count(frame, event, _):
        is_ours = frame.f_globals.get("__name__", "").startswith("anygpu")
        begins = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_ours and (begins or event == "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(count)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return next(moments) > moment


def at_every_moment(work, check, step=1):
    for moment in itertools.count(0, step):
        has_come = interrupted(work, moment)
        # On another thread, which a lock that was left taken would stop even if it is reentrant.
        with threads.in_parallel(lambda _: check(), [moment]) as results:
            list(results)
        if not has_come:
            return moment


def test_at_every_moment_of_a_run_with_new_sizes(device):
    session, sizes = anygpu.Session(SUMMING, device), itertools.cycle(range(257, 1024))

    def run():
        x = np.arange(next(sizes), dtype=np.float32)
        y = session.run({"x": x, "sum": x}, outputs={"sum2": "tensor"})["sum2"]
        np.testing.assert_array_equal(y.numpy(), 2 * x)

    run()
    assert at_every_moment(run, run) > 100
    large = device.empty((64 << 20,), "uint8")
    used = device.memory_used
    del large
    gc.collect()
    assert device.memory_used < used, "memory is no longer freed"


def test_at_every_moment_of_a_run_with_a_state(device):
    """The state has then taken the whole step or none of it."""
    session, state = anygpu.Session(SUMMING, device), anygpu.State({"sum2": "sum"})
    ones, seen = np.ones(300, np.float32), [2]
    session.run({"x": ones, "sum": ones}, state)

    def check():
        session.run({"x": ones}, state)
        (total,) = set(state["sum"])
        assert total - seen[-1] in (1, 2)
        seen.append(total)

    assert at_every_moment(lambda: session.run({"x": ones}, state), check) > 30


def test_at_every_moment_of_starting_a_run_in_the_background(device):
    session, x = anygpu.Session(SUMMING, device), np.ones(300, np.float32)

    def run():
        assert (session.run_async({"x": x, "sum": x}).result(programs.PATIENCE)["sum2"] == 2).all()

    assert at_every_moment(run, run) > 5


@pytest.mark.parametrize(("is_cached", "step"), [(False, 101), (True, 29)])
def test_at_many_moments_of_a_first_run(device, is_cached, step):
    sessions, x = [], np.ones(300, np.float32)

    def first():
        sessions[:] = [sessions.pop() if sessions else anygpu.Session(SUMMING, device)]
        assert (sessions[0].run({"x": x, "sum": x})["sum2"] == 2).all()

    def check():
        first()
        if not is_cached:
            shutil.rmtree(file.FOLDER)
        sessions[:] = [anygpu.Session(SUMMING, device)]

    check()
    assert at_every_moment(first, check, step=step) > 10 * step


@pytest.mark.skipif(sys.platform == "win32", reason="it has no pthread_kill")
def test_while_compiling_it_waits_for_one_shader_and_not_for_all(tmp_path, monkeypatch):
    device, compiled, translate = anygpu.Device("vulkan"), [], slang.translate
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(threads.os, "cpu_count", lambda: 16)
    body = "a = Softmax(x)  b = CumSum(a, axis)  c = ReduceMax(b)  y = Div(b, c)"
    session = anygpu.Session(
        parse("(float[n, 19] x) => (float[n, 19] y)", f"axis = Constant<value_int = 0>() {body}"),
        device,
    )

    def translating(*arguments):
        if first.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        compiled.append(code := translate(*arguments))
        return code

    first = threading.Lock()
    monkeypatch.setattr(slang, "_turns", threading.Semaphore(1))
    monkeypatch.setattr(slang, "translate", translating)
    inputs = {"x": np.ones((4, 19), np.float32)}
    with pytest.raises(KeyboardInterrupt):
        session.run(inputs)
    assert len(compiled) <= 1
    np.testing.assert_allclose(session.run(inputs)["y"][:, 0], [0.25, 0.5, 0.75, 1], rtol=1e-5)
    assert len(compiled) > 2


@pytest.mark.skipif(sys.platform == "win32", reason="Ctrl-C would go to the whole console")
def test_a_real_one_ends_each_kind_of_wait_while_another_thread_goes_on():
    program = """
        import sys, threading, numpy as np, anygpu
        from tests.processes.models import COUNTING

        session, x = anygpu.Session(COUNTING, DEVICE), np.zeros(4, np.float32)
        done, cancel, endless = threading.Event(), threading.Event(), {"turns": 9_000_000, "x": x}

        def is_right():
            return session.run({"turns": 3, "x": x})["y"][0] == 3

        def other():
            while not done.is_set():
                assert is_right()

        def for_the_device():
            backend = session.device._queue.backend
            backend.wait(backend.completed() + 10**9)

        def in_the_background():
            session.run_async(endless, cancel=cancel).result()

        assert is_right()
        threading.Thread(target=other).start()
        for wait in (lambda: session.run(endless), for_the_device, in_the_background):
            try:
                threading.Timer(0.2, print, ["ready"]).start()
                wait()
            except KeyboardInterrupt:
                print(is_right())
        cancel.set()
        print(session.run_async({"turns": 2, "x": x}).result()["y"][0])
        done.set()
    """
    process = programs.start(program)
    for _ in range(3):
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "True\n"
    assert process.stdout.readline() == "2.0\n"
    assert programs.finish(process) == (0, "", "")
