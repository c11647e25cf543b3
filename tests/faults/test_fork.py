"""A process that is forked after its parent has opened the GPU."""

import subprocess
import sys

import pytest

from tests import tested

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")

PROGRAM = """
import gc, multiprocessing, os, sys, warnings
import anygpu
from tests.checking import assert_close
from tests.faults.models import Layers

name, layers = sys.argv[1], Layers()
inputs, right = layers.case()
warnings.simplefilter("ignore", DeprecationWarning)

def run(session):
    return session.run(inputs)["y"]

def in_child(work):
    if not (pid := os.fork()):
        work()
        os._exit(0)  # as multiprocessing does: ONNX Runtime would wait for threads that are gone
    assert os.waitpid(pid, 0)[1] == 0

in_child(lambda: assert_close(run(anygpu.Session(layers.model, name, fallback=False)), right))

session, on_cpu = (anygpu.Session(layers.model, x) for x in (name, "cpu"))
device = session.device
graph = anygpu.Graph()
program = device.compile(graph, {"y": graph.input("x", ["n", 64], "float32") + 1})
tensor, mapped = device.tensor(inputs["x"]), device.tensor(inputs["x"], "upload")
program(**inputs)
for each in (session, on_cpu):
    each.run_async(inputs).result()

def refused():
    for use in (
        lambda: run(session),
        lambda: session.run_async(inputs).result(),
        lambda: program(**inputs),
        lambda: program(x=layers.case(300)[0]["x"]),
        tensor.numpy,
        mapped.mapped,
        lambda: device.empty([4]),
        lambda: device.queue.submit(device.commands()),
        lambda: anygpu.Device(name),
        lambda: anygpu.Session(layers.model, name),
    ):
        try:
            use()
        except anygpu.DeviceError as error:
            assert "forked" in str(error) and "'spawn'" in str(error), error
        else:
            raise AssertionError("it was not refused")
    assert_close(on_cpu.run_async(inputs).result()["y"], right)
    with warnings.catch_warnings(record=True) as said:
        assert_close(run(anygpu.Session(layers.model, "high-performance")), right)
    assert "forked" in str(said[0].message)
    session.close()
    gc.collect()

with program._plans._lock:  # as if another thread were compiling
    in_child(refused)

with multiprocessing.get_context("fork").Pool(1) as pool:
    try:
        pool.apply(run, [session])
    except anygpu.DeviceError as error:
        print("the pool says:", error)
assert_close(run(session), right)
"""


@pytest.mark.parametrize("name", {tested.name(): 0, "slangpy-vulkan": 0})
def test_the_child_gets_a_clear_error_and_the_parent_goes_on(name):
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, name], capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 0, result.stderr
    assert "the pool says: the device cannot be used: this process was forked" in result.stdout
