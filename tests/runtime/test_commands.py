"""Command lists, fences, a program's sizes, and the query for support."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.backends import slang
from anygpu.backends.base import Barrier, Dispatch
from tests import tested
from tests.checking import assert_close, check, random
from tests.runtime.test_programs import WEIGHTS, expected, network, spy


def counter(device):
    graph = anygpu.Graph()
    x = graph.input("x", ("n",), "int32")
    return device.compile(graph, {"y": x + 1}, aliases={"y": "x"})


def lookup(device, name="lookup"):
    graph = anygpu.Graph()
    with graph.origin([name]):
        y = ops.gather(graph.constant(WEIGHTS), graph.input("i", (1,), "int32"))
    return device.compile(graph, {"y": y})


def test_a_list_is_recorded_once_and_reads_its_tensors_anew(gpu_or_cpu, monkeypatch):
    device, program = gpu_or_cpu, network(gpu_or_cpu)
    assert program.output_shapes({"x": (40, 16)}) == {"y": (40, 16)}
    source, result = (device.empty((40, 16), memory=kind) for kind in ("upload", "readback"))
    x, y, z = (device.empty((40, 16)) for _ in range(3))
    commands = device.commands()
    commands.copy(source, x)
    commands.dispatch(program, inputs={"x": x}, outputs={"y": y})
    commands.dispatch(program, inputs={"x": y}, outputs={"y": z})
    commands.copy(z, result)
    recorded = spy(monkeypatch, device, "record") if device.capabilities else [None]
    for seed in range(3):
        source.mapped()[...] = data = random(40, 16, seed=seed)
        fence = device.queue.submit(commands)
        assert fence.wait() and fence.done
        assert_close(result.mapped(), expected(expected(data)))
    assert len(recorded) == 1


def test_a_program_keeps_within_the_scratch_that_it_reports(any_device):
    program = network(any_device)
    size = program.scratch_size({"x": (40, 16)})
    assert (size, program.persistent_size) == (40 * 16 * 4, WEIGHTS.nbytes)
    memory = any_device.buffer(size + 32)
    guarded = memory.tensor((memory.size,), "uint8")
    guarded.write(np.full(memory.size, 0xFF, np.uint8))
    x, y = any_device.tensor(random(40, 16)), any_device.empty((40, 16))
    commands = any_device.commands()
    commands.dispatch(program, {"x": x}, {"y": y}, scratch=memory.view(16, size))
    any_device.queue.submit(commands)
    assert_close(y.numpy(), expected(x.numpy()))
    after = guarded.numpy()
    assert after[:16].min() == after[-16:].min() == 0xFF > after.min()


def test_barriers_follow_byte_ranges_across_programs(device, monkeypatch):
    buffer, commands = device.buffer(64), device.commands()
    buffer.tensor((16,), "int32").write(np.zeros(16, np.int32))
    for offset, count in ((0, 4), (16, 4), (16, 8), (48, 4)):
        commands.dispatch(counter(device), {"x": buffer.tensor((count,), "int32", offset=offset)})
    recorded = spy(monkeypatch, device, "record")
    device.queue.submit(commands).wait()
    kinds = [type(command) for command in recorded[0][0]]
    assert kinds[kinds.index(Dispatch) :] == [Dispatch, Dispatch, Dispatch, Barrier, Dispatch]
    assert buffer.tensor((16,), "int32").numpy()[::4].tolist() == [1, 2, 1, 1]


def test_a_write_waits_for_earlier_readers(gpu_or_cpu):
    a, b, spare = (gpu_or_cpu.tensor(random(500, seed=seed)) for seed in range(3))
    commands = gpu_or_cpu.commands()
    for source, target in ((a, spare), (b, a), (spare, b)):
        commands.copy(source, target)
    gpu_or_cpu.queue.submit(commands)
    assert_close(np.stack([b.numpy(), a.numpy()]), np.stack([random(500, seed=s) for s in (0, 1)]))


@pytest.mark.parametrize("dtype", ["int8", "float16", "int64"])
def test_a_copy_follows_strides(gpu_or_cpu, dtype):
    data = random(5, 7, dtype=dtype)
    source, target = gpu_or_cpu.tensor(data), gpu_or_cpu.empty((7, 5), dtype)
    commands = gpu_or_cpu.commands()
    commands.copy(source.view((7, 5), (1, 7)), target)
    gpu_or_cpu.queue.submit(commands)
    assert_close(target.numpy(), data.T)


def test_a_list_can_be_in_flight_many_times_from_many_threads(any_device):
    x, commands = any_device.tensor(np.zeros(1000, np.int32)), any_device.commands()
    commands.dispatch(counter(any_device), {"x": x})
    with ThreadPoolExecutor(4) as pool:
        fences = list(pool.map(any_device.queue.submit, [commands] * 150))
    commands.dispatch(counter(any_device), {"x": x})
    last = any_device.queue.submit(commands)
    del commands
    gc.collect()
    assert last.wait(timeout=60) and all(fence.done for fence in fences)
    assert set(x.numpy()) == {152}


def test_a_submit_does_not_wait_and_a_wait_can_time_out(device, monkeypatch):
    commands = device.commands()
    commands.dispatch(counter(device), {"x": device.empty((4,), "int32")})
    with monkeypatch.context() as stalled:
        stalled.setattr(device._queue.backend, "completed", lambda: 0)
        waits = spy(stalled, device, "wait")
        fences = [device.queue.submit(commands) for _ in range(3)]
        assert not (waits or fences[0].done or fences[0].wait(timeout=0.01))
        assert waits == [
            (fences[0]._ticket, 0.01)
        ]  # the backend sleeps, and the fence does not poll
        assert not commands._idle  # each of the three has a recording of its own
    assert fences[-1].wait()
    assert len(commands._idle) == 3


def test_a_failed_check_is_raised_by_its_fence_or_by_the_next_wait(gpu_or_cpu):
    device, commands = gpu_or_cpu, gpu_or_cpu.commands()
    good, index = (device.tensor(np.array([3], np.int32), "upload") for _ in range(2))
    y = device.empty((1, 16))
    commands.dispatch(lookup(device, "first"), {"i": good}, {"y": y})
    commands.dispatch(lookup(device, "second"), {"i": index}, {"y": y})

    index.mapped()[0] = 99
    failed = device.queue.submit(commands)
    for _ in range(2):
        with pytest.raises(anygpu.InputError, match="'second'"):
            failed.wait()
    for wait in (device.queue.wait, y.numpy, lambda: device.queue.submit(device.commands()).wait()):
        device.queue.submit(commands)
        with pytest.raises(anygpu.InputError, match="'second'"):
            wait()
    index.write(np.array([5], np.int32))
    assert device.queue.submit(commands).wait()
    assert_close(y.numpy(), WEIGHTS[5:6])


def test_misuse_is_named(any_device):
    device, other = any_device, anygpu.Device("cpu")
    program, commands, buffer = network(device), device.commands(), device.buffer(4096)
    x, y = buffer.tensor((4, 16)), buffer.tensor((4, 16), offset=256)

    def dispatch(x=x, y=y, scratch=None):
        commands.dispatch(program, {"x": x}, {"y": y}, scratch)

    misuse = {
        "has 16 bytes, but 256 are needed": lambda: dispatch(scratch=device.buffer(16)),
        "scratch shares memory with 'y'": lambda: dispatch(scratch=buffer.view(496, 256)),
        "must be in device memory": lambda: dispatch(scratch=device.buffer(256, "upload")),
        "not a buffer of this device": lambda: dispatch(scratch=other.buffer(256)),
        "cannot share memory": lambda: dispatch(y=buffer.tensor((4, 16), offset=240)),
        "its elements meet": lambda: dispatch(y=y.view((4, 16), (0, 1))),
        "belongs to another device": lambda: dispatch(x=other.empty((4, 16))),
        "must be a Tensor": lambda: dispatch(x=random(4, 16)),
        r"needs a Tensor of float32\[4, 16\]": lambda: dispatch(y=device.empty((5, 16))),
        "have no tensor": lambda: commands.dispatch(program, {"x": x}),
        "not a program of this": lambda: commands.dispatch(network(other), {"x": x}, {"y": y}),
        "not a tensor of this": lambda: commands.copy(x, other.empty((4, 16))),
        "types or shapes differ": lambda: commands.copy(x, y.view((64,))),
        "of a copy cannot share": lambda: commands.copy(x, x),
        "not a command list of this": lambda: other.queue.submit(commands),
        "expected the inputs": lambda: program.scratch_size({"z": (4, 16)}),
    }
    for message, action in misuse.items():
        with pytest.raises(anygpu.InputError, match=message):
            action()
    assert device.queue.submit(commands).wait()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_query_names_the_kernels_that_run_and_compiles_none(any_device, monkeypatch, dtype):
    a, b = random(40, 32, dtype=dtype), random(32, 48, dtype=dtype)
    ran = check(any_device, ops.matmul, a, b)
    monkeypatch.setattr(slang, "to_spirv", None)
    monkeypatch.setattr(any_device._queue.backend, "pipelines", None)
    support = any_device.query(ops.matmul, (a.shape, dtype), (b.shape, dtype))
    assert support and support.dispatches == ran
    portable = any_device.query(ops.matmul, (a.shape, dtype), b, metacommands=False)
    assert [dispatch.metacommand for dispatch in portable.dispatches] == [False]


def test_a_query_says_why_not():
    device, cpu = anygpu.Device(tested.name(), without=["float64"]), anygpu.Device("cpu")
    support = device.query(ops.sqrt, ((4,), "float64"))
    assert not support and "no float64" in support.reason
    assert "too large" in device.query(ops.relu, ((2**20, 2**20), "float32")).reason
    assert cpu.query(ops.sqrt, ((4,), "float64"))
    assert "cannot multiply" in cpu.query(ops.matmul, *[((2, 3), "float32")] * 2).reason
    with pytest.raises(anygpu.InputError, match="a fixed shape and a type"):
        device.query(ops.relu, (("n",), "float32"))
