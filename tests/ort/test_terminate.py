"""`RunOptions.terminate`, set while ONNX Runtime is inside the provider."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import anygpu.ort
from anygpu.limits import MOST_COUNTED_ITERATIONS
from anygpu.ort.capi import termination
from anygpu.ort.capi.api import api
from anygpu.ort.provider import memory
from anygpu.ort.tally import TALLY
from anygpu.runtime.submission import Submission
from tests.ort.sessions import CPU, OURS, model, session

TERMINATED = "Exiting due to terminate flag being set to true"
X, FOR_AGES = np.float32([[1, 2], [3, 5]]), np.array(MOST_COUNTED_ITERATIONS)
LOOP = """y = Loop(n, , start) <body = b (int64 i, bool c, float[2, 2] a) => (bool d, float[2, 2] e)
    { d = Identity(c) e = Neg(a) }>"""
SIGNATURE = "g (float[2, 2] x, int64 n) => (float[2, 2] y, float z)"
WHOLE = model(f"{SIGNATURE} {{ start = Abs(x) {LOOP} z = ReduceSum<keepdims = 0>(x) }}")
SHARED_WITH_THE_CPU = model(f"{SIGNATURE} {{ start = Abs(x) {LOOP} z = Det(x) }}")


def at_submission(monkeypatch, number, action):
    start, counter = Submission.start, itertools.count(1)

    def counted(*arguments):
        start(*arguments)
        if next(counter) == number:
            action()

    monkeypatch.setattr(Submission, "start", counted)
    return counter


def check_loop(ours, settings=None):
    before = TALLY.runs
    assert (ours.run(None, {"x": X, "n": np.array(3)}, settings)[0] == -X).all()
    assert TALLY.runs > before and ours.get_providers() == [OURS, CPU]


@pytest.mark.parametrize("source", [WHOLE, SHARED_WITH_THE_CPU], ids=["whole", "shared"])
@pytest.mark.parametrize("mode", ["ORT_SEQUENTIAL", "ORT_PARALLEL"])
def test_a_loop_ends_at_its_next_iteration(monkeypatch, source, mode):
    anygpu.ort.register()
    options, settings = onnxruntime.SessionOptions(), onnxruntime.RunOptions()
    options.execution_mode = getattr(onnxruntime.ExecutionMode, mode)
    options.log_severity_level, options.inter_op_num_threads = 4, 2
    ours = onnxruntime.InferenceSession(source, options, [(OURS, {"device": "vulkan"}), CPU])
    check_loop(ours, settings)
    submissions = at_submission(monkeypatch, 20, lambda: setattr(settings, "terminate", True))
    with pytest.raises(Fail, match=TERMINATED):
        ours.run(None, {"x": X, "n": FOR_AGES}, settings)
    assert next(submissions) == 21
    check_loop(ours)
    settings.terminate = False
    check_loop(ours, settings)


def test_a_flag_that_cannot_be_found_stops_a_run_between_nodes(monkeypatch):
    anygpu.ort.register()
    monkeypatch.setattr(api, "RunOptionsSetTerminate", lambda options: None)
    monkeypatch.setattr(termination, "_offset", termination._offset.__wrapped__)
    assert termination._offset() is None
    ours, settings = session(SHARED_WITH_THE_CPU), onnxruntime.RunOptions()
    check_loop(ours, settings)
    settings.terminate = True
    with pytest.raises(Fail, match=TERMINATED):
        ours.run(None, {"x": X, "n": np.array(3)}, settings)
    check_loop(ours)


@pytest.mark.parametrize("earlier_runs", [0, 2])
@pytest.mark.parametrize("output", ["cpu", "dml"])
def test_a_wait_for_one_long_group_ends(monkeypatch, earlier_runs, output):
    ours, settings = (
        session(model("g (float[2, 2] x) => (float[2, 2] y) { y = Neg(x) }")),
        onnxruntime.RunOptions(),
    )
    binding = ours.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", output)

    def run():
        if output == "cpu":
            return ours.run(None, {"x": X}, settings)[0]
        ours.run_with_iobinding(binding, settings)
        return binding.copy_outputs_to_cpu()[0]

    for _ in range(earlier_runs):
        run()
    waiter, blocks = anygpu.Device("vulkan")._queue.backend._waiter, len(memory._blocks)
    with monkeypatch.context() as stalled:

        def stall():
            stalled.setattr(waiter, "_completed", lambda: 0)
            stalled.setattr(waiter, "_sleep", lambda *_: setattr(settings, "terminate", True))

        at_submission(stalled, 1, stall)
        with pytest.raises(Fail if output == "cpu" else RuntimeError, match=TERMINATED):
            run()
    assert len(memory._blocks) <= blocks
    settings.terminate = False
    assert (run() == -X).all()


def test_only_the_run_with_those_options_ends(monkeypatch):
    ours, settings, began = (
        session(WHOLE),
        [onnxruntime.RunOptions() for _ in range(2)],
        threading.Event(),
    )
    at_submission(monkeypatch, 5, began.set)
    with ThreadPoolExecutor(1) as pool:
        endless = pool.submit(ours.run, None, {"x": X, "n": FOR_AGES}, settings[0])
        try:
            assert began.wait(120)
            caller, start = threading.current_thread(), Submission.start

            def terminating(*arguments):
                start(*arguments)
                if threading.current_thread() is caller:
                    settings[1].terminate = True

            monkeypatch.setattr(Submission, "start", terminating)
            with pytest.raises(Fail, match=TERMINATED):
                ours.run(None, {"x": X, "n": FOR_AGES}, settings[1])
            check_loop(ours)
            assert not endless.done()
        finally:
            settings[0].terminate = True
        with pytest.raises(Fail, match=TERMINATED):
            endless.result()
