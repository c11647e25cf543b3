"""Programs: changing sizes, replay, tensors, aliasing, memory and threads."""

import dataclasses
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.backends.base import Barrier, Dispatch
from tests import tested
from tests.checking import assert_close, check, random

WEIGHTS = random(16, 16)


def network(device):
    graph = anygpu.Graph()
    x = graph.input("x", ("rows", 16))
    return device.compile(graph, {"y": ops.softmax(ops.relu(x @ graph.constant(WEIGHTS)), 0)})


def expected(x):
    weights = np.exp(np.maximum(x.astype(np.float64) @ WEIGHTS, 0))
    return (weights / weights.sum(0)).astype(np.float32)


def spy(monkeypatch, device, method):
    backend, calls = device._queue.backend, []
    original = getattr(backend, method)
    monkeypatch.setattr(backend, method, lambda *args: calls.append(args) or original(*args))
    return calls


def test_a_new_size_compiles_nothing_and_a_run_is_one_submit(any_device, monkeypatch):
    program = network(any_device)
    program(x=random(100, 16))
    compiled, submitted = (spy(monkeypatch, any_device, name) for name in ("pipelines", "submit"))
    for rows in (101, 99, 5, 250, 100):
        assert_close(program(x=(x := random(rows, 16)))["y"], expected(x))
    assert (len(compiled), len(submitted)) == (0, 5)


def test_a_similar_size_reuses_the_recording(device, monkeypatch):
    program = network(device)
    program(x=random(100, 16))
    recorded = spy(monkeypatch, device, "record")
    assert_close(program(x=(x := random(99, 16)))["y"], expected(x))
    assert not recorded


def test_many_sizes_keep_their_recordings(any_device, monkeypatch):
    graph = anygpu.Graph()
    x = graph.input("x", ("rows", 48))
    program = any_device.compile(graph, {"y": ops.softmax(ops.relu(x) + 1, 1) * ops.reduce_max(x)})
    lengths = np.random.default_rng(0).permutation(np.arange(256, 8, -2))
    for rows in (256, *lengths):
        program(x=random(rows, 48))
    recorded = spy(monkeypatch, any_device, "record")
    for rows in lengths:
        weights = np.exp(np.maximum(x := random(rows, 48), 0))
        assert_close(program(x=x)["y"], weights / weights.sum(1, keepdims=True) * x.max())
    assert not recorded


def test_scratch_may_exceed_what_one_binding_reaches(monkeypatch):
    device = anygpu.Device(tested.name(), without=["device-addresses"])
    backend, graph = device._queue.backend, anygpu.Graph()
    narrow = dataclasses.replace(backend.capabilities, binding_range=20 << 10)
    monkeypatch.setattr(backend, "capabilities", narrow)
    x = graph.input("x", ("rows", 64))
    outputs = {"y": ops.softmax(ops.softmax(ops.softmax(x, 0) * 9, 1) * 9, 0)}
    program, reference = (each.compile(graph, outputs) for each in (device, anygpu.Device("cpu")))
    for rows in (64, 63, 8):
        assert_close(program(x=(x := random(rows, 64)))["y"], reference(x=x)["y"])
    assert program.scratch_size({"x": (64, 64)}) > narrow.binding_range


def test_small_independent_kernels_share_a_dispatch(any_device):
    def outputs(a, b, c):
        return a + 1, ops.relu(b) * 2, c[::-1] * c, -a[:1]

    arrays = random(50, 5), random(7, dtype="float16"), random(256, dtype="int32")
    assert len(check(any_device, outputs, *arrays, symbolic=[0])) == 1


def test_independent_dispatches_share_a_barrier(device, monkeypatch):
    graph = anygpu.Graph()
    x = graph.input("x", (8, 8))
    program = device.compile(graph, {"y": ops.softmax(x, 0) @ ops.softmax(x, 1)})
    recorded = spy(monkeypatch, device, "record")
    program(x=random(8, 8))
    kinds = [type(command) for command in recorded[-1][0]]
    assert kinds[kinds.index(Dispatch) :][:4] == [Dispatch, Dispatch, Barrier, Dispatch]


def test_scratch_is_reused_along_a_chain(device):
    graph = anygpu.Graph()
    x = graph.input("x", (64, 64))
    for step in range(12):
        x = ops.softmax(x, step % 2)
    program = device.compile(graph, {"y": x})
    assert program.scratch_size({"x": (64, 64)}) == 2 * 64 * 64 * 4


def test_strided_tensors_in_and_out(any_device):
    graph = anygpu.Graph()
    program = any_device.compile(graph, {"y": graph.input("x", ("n", 8), "float16") + 1})
    data = random(9, 16, dtype="float16")
    source, target = any_device.tensor(data), any_device.tensor(np.zeros((16, 16), np.float16))
    for strides, offset in (((16, 1), 8), ((16, 2), 1), ((1, 16), 3)):
        view = source.view((5, 8), strides, offset)
        program.run({"x": view}, {"y": target.view((5, 8), (16, 1), 17)})
        right = np.zeros((16, 16), np.float16)
        right[1:6, 1:9] = view.numpy() + 1
        np.testing.assert_array_equal(target.numpy(), right)
    np.testing.assert_array_equal(source.view((5, 8), (16, 2), 1).numpy(), data[:5, 1::2])


def test_a_cache_grows_in_place_within_its_capacity(any_device):
    graph = anygpu.Graph()
    cache, new = graph.input("cache", (2, "length", 8)), graph.input("new", (2, 1, 8))
    updated = ops.update_slice(cache, new, (0, cache.shape[1] - 1, 0))
    outputs = {"updated": updated, "total": ops.reduce_sum(updated, 1)}
    program = any_device.compile(graph, outputs, aliases={"updated": "cache"})

    rows, memory = random(2, 6, 8), any_device.empty((2, 16, 8))
    for length in range(1, 7):
        view = memory.view((2, length, 8), memory.strides)
        outcome = program.execute({"cache": view, "new": rows[:, length - 1 : length]}, {}, (), {})
        assert_close(outcome.outputs["total"], rows[:, :length].sum(1))
    assert len(outcome.dispatches) == 2  # no copy of the whole


IN_PLACE = {
    "pointwise": lambda a, b: {"a": a * 2 + b},
    "reads its neighbours": lambda a, b: {"a": a[::-1] + a},
    "another reads the old": lambda a, b: {"a": a + 1, "other": ops.softmax(a)},
    "another reads old and new": lambda a, b: {"a": a + 1, "other": ops.softmax(a + 1) * a},
    "swap": lambda a, b: {"a": b, "b": a},
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_an_alias_never_changes_what_is_read(device, name):
    graph = anygpu.Graph()
    outputs = IN_PLACE[name](graph.input("a", (5000,)), graph.input("b", (5000,)))
    arrays = {"a": random(5000, seed=1), "b": random(5000, seed=2)}
    right = anygpu.Device("cpu").compile(graph, outputs).run(arrays)

    tensors = {key: device.tensor(array) for key, array in arrays.items()}
    results = device.compile(graph, outputs, aliases={k: k for k in outputs if k in arrays}).run(
        tensors
    )
    for key in outputs:
        assert_close(tensors[key].numpy() if key in arrays else results[key], right[key])


def test_a_bad_index_fails_the_run_and_only_that_run(any_device):
    graph = anygpu.Graph()
    with graph.origin(["lookup"]):
        y = ops.gather(graph.constant(WEIGHTS), graph.input("i", (2,), "int32"))
    program = any_device.compile(graph, {"y": y})
    with pytest.raises(anygpu.InputError, match=r"'lookup'.*out of range.*16"):
        program(i=np.array([0, 2**30], np.int32))
    assert_close(program(i=np.array([-16, 15], np.int32))["y"], WEIGHTS[[0, 15]])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, r"expected the inputs \['x'\]"),
        ({"x": np.zeros((2, 16))}, "must be float32, but is float64"),
        ({"x": np.zeros((2, 15), np.float32)}, r"must have shape .*16\], but has \[2, 15\]"),
    ],
)
def test_wrong_inputs_are_named(device, inputs, message):
    with pytest.raises(anygpu.InputError, match=message):
        network(device).run(inputs)


def test_sizes_that_must_agree_are_checked_at_each_run(device):
    graph = anygpu.Graph()
    program = device.compile(graph, {"y": graph.input("a", ("n",)) + graph.input("b", ("m",))})
    with pytest.raises(anygpu.InputError, match=r"do not broadcast.*n = 3, m = 4"):
        program(a=random(3), b=random(4))


@pytest.mark.parametrize("one", [slice(1), slice(2, 3), slice(-1, None), slice(-3, -2)])
def test_one_element_of_a_named_axis_broadcasts(device, one):
    graph = anygpu.Graph()
    x = graph.input("x", ("rows", 4))
    program = device.compile(graph, {"y": x[one] * x - x[one], "z": x[one] + x[one]})
    for rows in (3, 7):
        x = random(rows, 4)
        outputs = program(x=x)
        assert_close(outputs["y"], x[one] * x - x[one])
        assert_close(outputs["z"], 2 * x[one])


def test_an_output_may_not_overlap_an_input(device):
    data = device.tensor(random(4, 16))
    with pytest.raises(anygpu.InputError, match="share memory"):
        network(device).run({"x": data}, {"y": data})


def test_threads_get_their_own_results(device):
    program = network(device)

    def work(seed):
        for step in range(12):
            x = random(1 + (seed * 37 + step * 53) % 700, 16, seed=seed)
            assert_close(program(x=x)["y"], expected(x))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_weights_and_scratch_are_shared_and_then_freed():
    device = anygpu.Device(tested.name(), without=["float64"])  # one that no other test holds
    allocated, table = device._queue.backend.allocated, random(2048, 2048)

    def run():
        graph = anygpu.Graph()
        x = graph.input("x", (2048, 1))
        program = device.compile(
            graph, {"y": ops.reduce_max(ops.softmax(graph.constant(table) * x), 0)}
        )
        program(x=random(2048, 1))
        return program

    programs = [run()]
    one = allocated()
    programs += [run(), run()]
    assert 2 * table.nbytes <= one == allocated()
    programs.clear()
    gc.collect()
    assert allocated() <= table.nbytes  # a spare block for each kind of memory
    device._queue.trim()
    assert allocated() == 0


def test_timestamps_measure_the_device(device):
    assert 0 < network(device).time({"x": random(64, 16)}, repeats=2) < 60


def test_large_arrays_are_copied_whole_in_any_order(device):
    graph = anygpu.Graph()
    program = device.compile(graph, {"y": graph.input("x", (1001, 1001), "int32") + 1})
    x = np.arange(1001 * 1001, dtype=np.int32).reshape(1001, 1001)
    for given in (x, x.T, x[::-1]):
        np.testing.assert_array_equal(program(x=given)["y"], given + 1)
