"""Sizes beyond a device's limits work or are refused. `test_huge_tensors` has the real ones."""

import dataclasses

import numpy as np
import onnx
import pytest

import anygpu
from anygpu import ops
from anygpu.kernels.codegen import builder
from anygpu.module import plan as counts
from anygpu.runtime import plan
from tests import tested
from tests.checking import assert_close, build, check, random

WRAPS_TO_THREE = 2**32 + 3

# Each is a small tensor, through a view that takes no memory and has a size `n`.
VAST = {
    "one axis": lambda x, n: ops.reduce_sum(ops.broadcast_to(x[:1], (n,))),
    "reduced axes": lambda x, n: ops.reduce_sum(ops.broadcast_to(x, (n // 4, 4))),
    "joined axes": lambda x, n: ops.reshape(ops.broadcast_to(x, (n // 4, 4)), (-1,))[-5:],
    "padding": lambda x, n: ops.pad(x, [(n, 0)])[-6:],
    "shift": lambda x, n: ops.pad(x, [(3 - n, n - 3)]),
    "depth": lambda x, n: ops.broadcast_to(x[:1], (2, n)) @ ops.broadcast_to(x[:1], (n, 2)),
    "stored": lambda x, n: ops.broadcast_to(x, (n // 4, 4)),
}


@pytest.mark.parametrize("function", VAST.values(), ids=VAST)
def test_fixed_sizes_that_would_overflow_are_refused(device, function):
    graph = anygpu.Graph()
    program = device.compile(graph, {"y": function(graph.input("x", (4,)), WRAPS_TO_THREE)})
    with pytest.raises(anygpu.UnsupportedError, match=r"too large: the limit is 2,147,418,112"):
        program(x=random(4))


@pytest.mark.parametrize("function", VAST.values(), ids=VAST)
def test_a_size_that_grows_beyond_the_limit_is_refused(device, function):
    graph = anygpu.Graph()
    side = graph.input("side", ("side",)).shape[0]
    outputs = {"y": function(graph.input("x", (4,)), side * side + 3)}
    program, reference = (each.compile(graph, outputs) for each in (device, anygpu.Device("cpu")))
    small = {"x": random(4), "side": random(3)}
    assert_close(program.run(small)["y"], reference.run(small)["y"])
    with pytest.raises(anygpu.UnsupportedError, match="too large"):
        program(x=random(4), side=random(2**16))


def test_a_size_that_is_read_as_data_never_wraps_around(device):
    graph = anygpu.Graph()
    x = graph.input("x", ("side",), np.int64)
    program = device.compile(graph, {"y": x + x.shape[0] * x.shape[0]})
    assert program(x=np.arange(3))["y"].tolist() == [9, 10, 11]
    with pytest.raises(anygpu.UnsupportedError, match="4,294,967,296 does not fit in 32 bits"):
        program(x=np.arange(2**16))


def test_a_view_may_have_more_elements_than_the_limit(device, monkeypatch):
    monkeypatch.setattr(counts, "MOST_ELEMENTS", 1000)
    check(device, lambda a, b: ops.reduce_max(a[:, None] * b, 1), random(900), random(800))


def test_a_view_that_would_take_hours_is_refused(device):
    with pytest.raises(anygpu.UnsupportedError, match="the limit is 4,398,046,511,104"):
        graph, outputs = build(
            lambda x: ops.reduce_sum(ops.broadcast_to(x, (2**25, 2**25)), 1)[:1], [x := random(1)]
        )
        device.compile(graph, outputs)(x0=x)


def test_strides_count_towards_the_limit(device, monkeypatch):
    graph, outputs = build(ops.relu, [random(20, 20)])
    program, whole = device.compile(graph, outputs), device.tensor(random(20, 60))
    monkeypatch.setattr(counts, "MOST_ELEMENTS", 1000)
    program(x0=whole.view((20, 20), (50, 1)))
    with pytest.raises(anygpu.UnsupportedError, match="1,160 elements is too large"):
        program(x0=whole.view((20, 20), (60, 1)))


def test_a_session_names_the_node_and_may_finish_on_the_cpu(device, monkeypatch):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> '
        "g (float[n] x) => (float[n] y) { [culprit] y = Relu(x) }"
    )
    monkeypatch.setattr(counts, "MOST_ELEMENTS", 1000)
    x = random(1001)
    with pytest.raises(anygpu.UnsupportedError, match="'culprit': a tensor of 1,001 elements"):
        anygpu.Session(model, device, fallback=False).run({"x": x})
    with pytest.warns(anygpu.FallbackWarning, match="too large"):
        assert_close(anygpu.Session(model, device).run({"x": x})["y"], np.maximum(x, 0))


def spread(x):
    return ops.reduce_sum(ops.softmax(x * ops.transpose(x), 0) * x, 1)


@pytest.mark.skipif(not tested.is_native(), reason="other APIs bind whole buffers")
def test_each_tensor_needs_only_its_own_bytes_of_a_binding(monkeypatch):
    device = anygpu.Device(tested.name(), without=["device-addresses"])
    backend = device._queue.backend
    narrow = dataclasses.replace(backend.capabilities, binding_range=20 << 10)
    monkeypatch.setattr(backend, "capabilities", narrow)
    check(device, lambda a, b: [a + b, a * b], random(64, 64), random(64, 64, seed=1))
    for function, array in [
        (ops.reduce_sum, random(6000)),  # an input,
        (lambda x: x * x[:, None], random(80)),  # an output,
        (lambda x: spread(x * x[:, None]), random(80)),  # an intermediate result
        (lambda x: x @ x.graph.constant(random(80, 80)), random(1, 80)),  # and weights
    ]:
        with pytest.raises(anygpu.UnsupportedError, match="this device binds 20,480 at most"):
            check(device, function, array)


def test_grids_wrap_onto_a_second_axis(device, monkeypatch):
    for module in (builder, plan):
        monkeypatch.setattr(module, "GRID_WIDTH", 3)

    def kernels(x):
        return ops.cumulative_sum(ops.softmax(x @ ops.transpose(x) / 9), 1), ops.reduce_max(x, 1)

    check(device, kernels, random(300, 9), symbolic=[0], tolerance=1e-4)


def test_more_than_one_allocation_is_refused(device):
    with pytest.raises((anygpu.OutOfMemoryError, anygpu.UnsupportedError), match="bytes"):
        device.empty((2**25, 2**25))
