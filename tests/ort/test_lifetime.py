"""Ctrl-C, and the end of the process."""

import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from anygpu.ort.capi import values
from anygpu.ort.provider import memory
from anygpu.ort.provider.whole_run import WholeRun
from anygpu.runtime.submission import Submission
from tests.ort.sessions import model, session

PRELUDE = """
import numpy as np, onnxruntime
from tests.ort.sessions import model, session
ours = session(model("g (float[n] x) => (float[n] y) { y = Neg(x) }"))
x = np.arange(1000, dtype=np.float32)
ours.run(None, {"x": x})
"""


def run_program(text):
    command = [sys.executable, "-X", "faulthandler", "-c", PRELUDE + textwrap.dedent(text)]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize(
    ("owner", "name", "earlier_runs"),
    [
        *((memory, "write", 0), (memory, "_forget", 0), (Submission, "wait", 0)),
        *((Submission, "start", 1), (Submission, "wait", 1), (values, "copies", 1)),
        *((values, "outputs_of", 1), (WholeRun, "settle", 1)),
    ],
)
def test_ctrl_c_comes_when_the_run_returns(monkeypatch, owner, name, earlier_runs):
    ours, x = session(model("g (float[n] x) => (float[n] y) { y = Neg(x) }")), np.float32([1, 2])
    for _ in range(earlier_runs):
        ours.run(None, {"x": -x})
    real = getattr(owner, name)

    def interrupted(*arguments, **options):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        return real(*arguments, **options)

    blocks = len(memory._blocks)
    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        ours.run(None, {"x": x})
    assert ours.run(None, {"x": x})[0].tolist() == [-1, -2]
    assert len(memory._blocks) <= blocks


def test_ctrl_c_at_any_moment():
    program = """
        import _thread, random, threading
        for _ in range(300):
            timer = threading.Timer(random.random() / 200, _thread.interrupt_main)
            try:
                timer.start()
                while True:
                    assert (ours.run(None, {"x": x})[0] == -x).all()
            except KeyboardInterrupt:
                pass
        print("survived")
    """
    assert run_program(program) == "survived\n"


def test_exit_with_sessions_values_and_a_running_thread():
    program = """
        import ctypes, threading
        value = onnxruntime.OrtValue.ortvalue_from_numpy(x, "dml")
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([ours, value, ours.io_binding()]))
        other = session(model("g (float[n] x) => (float[n] y) { y = Abs(x) }"))
        other.run(None, {"x": x})

        def forever():
            while True:
                ours.run(None, {"x": x})

        threading.Thread(target=forever, daemon=True).start()
        print(ours.run(None, {"x": value})[0][1])
    """
    assert run_program(program) == "-1.0\n"
