"""However a program ends, it neither hangs nor crashes."""

import signal
import sys

import pytest

from tests.processes import programs

COUNTING = """
    import sys, threading, time, numpy as np, anygpu
    from tests.processes.models import COUNTING
    session, x = anygpu.Session(COUNTING, DEVICE), np.zeros(4, np.float32)
    def count(turns):
        return session.run({"turns": turns, "x": x})["y"][0]
    def count_async(turns):
        return session.run_async({"turns": turns, "x": x})
    def forever(work):
        def repeat():
            while True:
                work()
                began.set()
        began = threading.Event()
        threading.Thread(target=repeat, daemon=True).start()
        began.wait()
"""
SUBMITTING = """
    import os, numpy as np, anygpu
    device, graph = anygpu.Device(DEVICE), anygpu.Graph()
    x = graph.input("x", (256, 256))
    program = device.compile(graph, {"y": x @ x})
    a, b = (device.tensor(np.ones((256, 256), np.float32)) for _ in "ab")
    commands = device.commands()
    commands.dispatch(program, inputs={"x": a}, outputs={"y": b})
    def submit():
        for _ in range(32):
            device.queue.submit(commands)
"""
LONG = 1_000_000  # turns, of which a hundred such runs would outlast any patience


@pytest.mark.parametrize("device", ["vulkan", "slangpy-vulkan", "cpu"])
def test_daemon_threads_may_be_running(device):
    program = """
        for work in [lambda: count(50), lambda: count(3), lambda: count_async(9).result()]:
            forever(work)
        sys.exit(3)
    """
    assert programs.run(COUNTING, program, device=device) == (3, "", "")


@pytest.mark.parametrize("work", ["count(3)", "count_async(3).result()"])
def test_a_daemon_thread_that_comes_back_after_slangpy_has_closed_ends_quietly(work):
    """It was between two runs when the others were stopped."""
    first = """
        import atexit
        atexit.register(lambda: (wake.set(), late.join(), print("ended")))
    """
    program = f"""
        wake = threading.Event()
        late = threading.Thread(target=lambda: (wake.wait(), {work}, print("ran")), daemon=True)
        late.start()
        {work}
    """
    assert programs.run(first, COUNTING, program, device="slangpy-vulkan") == (0, "ended\n", "")


def test_slangpy_closes_a_device_only_between_calls():
    program = """
        import threading, time, anygpu
        from anygpu.backends.slangpy.device import Access, spy

        def call():
            with access():
                began.set()
                time.sleep(0.5)
                print("called")

        access, began = Access(spy.Device(spy.DeviceType.vulkan)), threading.Event()
        access.on_close(lambda: print("closed"))
        threading.Thread(target=call).start()
        began.wait()
        access.device.close()
    """
    status, out, _ = programs.run(program)
    assert (status, out.splitlines()[-2:]) == (0, ["called", "closed"])


def test_a_daemon_thread_is_out_of_the_compiler_before_python_goes(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    program = """
        import itertools, os, threading
        from anygpu.backends import slang

        class Last:
            def __del__(self, write=os.write, is_compiling=slang._compiling.__len__):
                write(1, b"compiling" if is_compiling() else b"out")

        def compile_forever():
            for number in itertools.count():
                slang.to_spirv(f"[numthreads(1, 1, 1)] void run() {{}} // {number}")
                began.set()

        began, last = threading.Event(), Last()
        threading.Thread(target=compile_forever, daemon=True).start()
        began.wait()
    """
    assert programs.run(program) == (0, "out", "")


def test_work_in_flight_ends_before_python_goes():
    """Mesa's software driver would crash under it, though not every time."""
    program = """
        class Last:
            def __del__(self, write=os.write, vulkan=device._queue.backend.device):
                write(1, b"ended" if vulkan.completed() == vulkan.accepted else b"running")

        last = Last()
        submit()
    """
    assert programs.run(SUBMITTING, program, device="vulkan") == (0, "ended", "")


@pytest.mark.parametrize("device", ["vulkan", "slangpy-vulkan"])
def test_work_may_be_in_flight(device):
    assert programs.run(SUBMITTING, "submit()", device=device) == (0, "", "")


@pytest.mark.parametrize(
    "fault",
    ["ending.PATIENCE = 0.1", "ending.PATIENCE = 1e6; driver.lose(device)"],
    ids=["stuck", "lost"],
)
def test_work_that_never_ends_does_not_hold_up_the_exit(fault):
    program = f"""
        from anygpu import ending
        from tests.faults import driver
        with driver.intercepted(device, "QueueSubmit", lambda *_: 0):
            submit()
        {fault}
    """
    assert programs.run(SUBMITTING, program, device="vulkan") == (0, "", "")


def test_what_outlives_the_main_thread_can_still_import_compile_and_run():
    """Also after `sys.exit` in a thread, which ends only that."""
    program = """
        import atexit, sys, threading

        def work(number):
            import numpy as np, anygpu
            from tests.images.models import parse
            body = f"k = Constant<value_float = {number}.0>()  y = Mul(x, k)"
            session = anygpu.Session(parse("(float[n] x) => (float[n] y)", body), DEVICE)
            print(session.run_async({"x": np.ones(1 << 20, np.float32)}).result()["y"][-1])

        def late():
            threading.main_thread().join()
            work(2)
            sys.exit(5)

        atexit.register(work, 3)
        threading.Thread(target=late).start()
    """
    assert programs.run(program) == (0, "2.0\n3.0\n", "")


def test_queued_runs_are_made_before_an_ordinary_exit():
    program = """
        for turns in range(1, 5):
            count_async(turns).add_done_callback(lambda done: print(done.result()["y"][0]))
    """
    assert programs.run(COUNTING, program) == (0, "1.0\n2.0\n3.0\n4.0\n", "")


def test_an_uncaught_exception_drops_queued_runs():
    program = f"""
        count(1)
        futures = [count_async({LONG}) for _ in range(100)]
        futures[-1].add_done_callback(lambda done: print(done.cancelled()))
        raise KeyError("uncaught")
    """
    status, out, err = programs.run(COUNTING, program)
    assert (status, out, err.splitlines()[-1]) == (1, "True\n", "KeyError: 'uncaught'")


@pytest.mark.skipif(sys.platform == "win32", reason="Ctrl-C would go to the whole console")
@pytest.mark.parametrize("where", ["futures[0].result()", "pass"], ids=["waiting", "exiting"])
def test_ctrl_c_ends_a_program_with_queued_runs_and_busy_threads(where):
    program = f"""
        forever(lambda: count(20))
        futures = [count_async({LONG}) for _ in range(100)]

        def waits(frame, event, function):
            if event == "c_call" and (frame.f_code.co_name == "wait" or function is time.sleep):
                sys.setprofile(None)
                print("ready")
        sys.setprofile(waits)
        {where}
    """
    process = programs.start(COUNTING, program)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGINT)
    status, _, err = programs.finish(process)
    assert status in (0, -signal.SIGINT) and err.count("Traceback") == 1, err
    assert err.splitlines()[-1].startswith("KeyboardInterrupt")
