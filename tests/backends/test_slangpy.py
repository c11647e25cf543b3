"""What only the SlangPy backend does. `pytest --device slangpy-vulkan` runs the rest on it."""

import itertools
import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
import slangpy as spy

import anygpu
from anygpu.backends.base import Barrier, Copy, Memory, Shader, Span
from anygpu.backends.slangpy import adapter, ranges
from anygpu.backends.slangpy.backend import SlangPyBackend
from anygpu.runtime.queue import Queue
from tests import tested
from tests.checking import assert_close
from tests.docs import ROOT
from tests.faults.models import Layers

NAME = "slangpy-vulkan" if tested.is_native() else tested.name()
LAYERS = Layers()
EMPTY = Shader("[numthreads(1, 1, 1)] void run() {}")


@pytest.fixture
def queue() -> Queue:
    return anygpu.Device(NAME)._queue


def filled(queue, data):
    span = Span(queue.backend.allocate(data.size, Memory.DEVICE), 0, data.size)
    queue.upload(data, span)
    return span


def test_ranges_agree_with_sets():
    def members(pairs):
        return {byte for pair in pairs for byte in range(*pair)}

    for a, b in np.sort(np.random.default_rng(0).integers(0, 20, (200, 2, 3, 2))).tolist():
        a, b = list(map(tuple, a)), list(map(tuple, b))
        merged = ranges.merged(a)
        assert members(merged) == members(a)
        assert all(end < start for (_, end), (start, _) in itertools.pairwise(merged))
        assert members(ranges.without(merged, ranges.merged(b))) == members(a) - members(b)


def test_copies_within_one_buffer_keep_their_order(queue):
    whole = filled(queue, np.arange(12, dtype=np.uint8))
    first, second, third = (Span(whole.buffer, start, 3) for start in (1, 5, 9))
    queue.run([Copy(first, second), Barrier(), Copy(second, third)])
    assert queue.download(whole).tolist() == [0, 1, 2, 3, 4, 1, 2, 3, 8, 1, 2, 3]


def test_host_memory_that_is_still_on_its_way_back_is_not_uploaded(queue):
    backend, data = queue.backend, np.arange(1, 9, dtype=np.uint8)
    source, target = filled(queue, data), filled(queue, data * 0)
    host = Span(backend.allocate(8, Memory.READBACK), 0, 8)
    there, back = backend.record([Copy(source, host)]), backend.record([Copy(host, target)])
    backend.submit(there)
    backend.wait(backend.submit(back))
    assert np.array_equal(queue.download(target), data)
    assert np.array_equal(host.buffer.mapped[:8], data)


def test_an_applications_buffer_and_encoder(queue):
    backend, data = queue.backend, np.arange(16, dtype=np.uint8)
    theirs = backend.device.create_buffer(size=16, usage=spy.BufferUsage.unordered_access)
    encoder = backend.device.create_command_encoder()
    backend.encode([Copy(ours := filled(queue, data), Span(backend.wrap(theirs), 0, 16))], encoder)
    backend.device.submit_command_buffer(encoder.finish())
    assert np.array_equal(theirs.to_numpy(), queue.download(ours))


def test_a_buffer_that_kernels_cannot_bind_is_refused(queue):
    theirs = queue.backend.device.create_buffer(size=16, usage=spy.BufferUsage.shader_resource)
    with pytest.raises(anygpu.InputError, match="unordered_access"):
        queue.backend.wrap(theirs)


@pytest.mark.parametrize("cache", ["usable", "a file"])
def test_a_program_prints_nothing_and_may_exit_with_work_in_flight(cache, tmp_path, monkeypatch):
    program = f"""
        import numpy as np, anygpu
        device, graph = anygpu.Device({NAME!r}), anygpu.Graph()
        x = graph.input("x", (40, 40))
        program = device.compile(graph, {{"y": x @ x}})
        assert (program(x=np.ones((40, 40), np.float32))["y"] == 40).all()
        a, b = (device.tensor(np.ones((40, 40), np.float32)) for _ in "ab")
        commands = device.commands()
        commands.dispatch(program, inputs={{"x": a}}, outputs={{"y": b}})
        device.queue.submit(commands)
    """
    if cache == "a file":
        (tmp_path / "cache").touch()
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path / "cache"))
    command = [sys.executable, "-c", textwrap.dedent(program)]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout + ended.stderr) == (0, "")


@pytest.fixture
def session():
    """On a backend that no other test shares, since its arguments differ."""
    return anygpu.Session(LAYERS.model, anygpu.Device(NAME, memory_limit="98G"), fallback=False)


def remove(session, monkeypatch):
    """As Windows does: the device runs nothing more, and each of its fences reads 2⁶⁴ − 1."""
    removed = session.device._queue.backend.device
    is_finished, submit = spy.Device.is_submit_finished, spy.Device.submit_command_buffer

    def dropping(device, commands):
        empty = device.create_command_encoder().finish()
        return submit(device, empty if device is removed else commands)

    monkeypatch.setattr(spy.Device, "submit_command_buffer", dropping)
    monkeypatch.setattr(
        spy.Device, "is_submit_finished", lambda x, n: x is removed or is_finished(x, n)
    )


def test_a_removed_device_is_lost_and_never_gives_the_last_output(session, monkeypatch):
    (inputs, right), device = LAYERS.case(), session.device
    session.run(LAYERS.case(seed=1)[0])
    remove(session, monkeypatch)
    with pytest.raises(anygpu.DeviceLostError, match="removed"):
        session.run(inputs)
    assert device.is_lost
    assert_close(session.run(inputs)["y"], right)


@pytest.mark.parametrize(
    ("call", "use"),
    [
        ("create_buffer", lambda backend: backend.allocate(100 << 20, Memory.DEVICE)),
        ("create_compute_pipeline", lambda backend: backend.pipelines([EMPTY])),
    ],
)
def test_what_fails_on_a_removed_device_is_blamed_on_that(session, monkeypatch, call, use):
    def failing(*_, **__):
        raise RuntimeError("it failed with error: -2005270523 (unknown)")

    backend = session.device._queue.backend
    remove(session, monkeypatch)
    monkeypatch.setattr(spy.Device, call, failing)
    with pytest.raises(anygpu.DeviceLostError, match="removed"):
        use(backend)


def capabilities_on(target, *features, waves=(0, 0), threads=1024):
    """Of a device that SlangPy describes so."""
    limits = SimpleNamespace(
        min_wave_size=waves[0],
        max_wave_size=waves[1],
        max_compute_threads_per_group=threads,
        max_compute_thread_group_size=spy.math.uint3(1024),
    )
    info = SimpleNamespace(type=spy.DeviceType[target], limits=limits)
    device = SimpleNamespace(info=info, features=[spy.Feature[name] for name in features])
    return adapter_for(target).capabilities(device)


def adapter_for(target, memory=0):
    info = adapter._info("a GPU", "", b"", "integrated", "", memory)
    return adapter._adapter(target, 0, b"", info, adapter._limits("integrated", 0))


@pytest.mark.parametrize(
    ("waves", "by_itself", "pinned"),
    [
        ((32, 32), 32, 32),
        ((64, 64), 64, 64),
        ((32, 64), 0, 32),
        ((8, 16), 0, 16),
        ((64, 128), 0, 64),
        ((4, 128), 0, 32),
    ],
)
def test_direct3ds_waves_are_used_only_at_a_known_size(waves, by_itself, pinned):
    old = "sm_6_0", "wave_ops"
    assert capabilities_on("d3d12", *old, waves=waves).subgroup == by_itself
    assert capabilities_on("d3d12", *old, "sm_6_6", waves=waves).subgroup == pinned
    assert capabilities_on("d3d12", "sm_6_0", "sm_6_6", waves=waves).subgroup == 0


def test_metals_limit_on_threads_is_not_the_product_of_its_axes():
    assert capabilities_on("metal", threads=1024**3).threads == 1024


def test_metal_is_refused_memory_before_a_command_buffer_could_fail(queue):
    backend = SlangPyBackend(queue.backend.device, adapter=adapter_for("metal", 8 << 20))
    held = backend.allocate(5 << 20, Memory.DEVICE)
    with pytest.raises(anygpu.OutOfMemoryError, match="limit of 8,388,608"):
        backend.allocate(held.size, Memory.DEVICE)


@pytest.mark.skipif(sys.platform != "linux", reason="scripts/test.py brings the layer on Linux")
@pytest.mark.parametrize("fault", ["", "undeclared"])
def test_the_validation_layer_is_silent_unless_a_fault_is_planted(fault, tmp_path):
    program = f"""
        import numpy as np, anygpu
        from anygpu.backends import slang
        if {fault!r}:
            whole = slang._keeping_ieee
            slang._keeping_ieee = lambda x: whole(x).replace("float_controls", "16bit_storage")
        device, graph = anygpu.Device("slangpy-vulkan"), anygpu.Graph()
        x, wide = graph.input("x", (40, 40), "float16"), graph.input("wide", (5,), "float64")
        outputs = dict(y=anygpu.ops.softmax(x @ x), narrow=x > 0, square=wide * wide)
        results = device.compile(graph, outputs)(x=np.ones((40, 40), "float16"), wide=np.ones(5))
        assert np.allclose(results["y"], 1 / 40, 1e-3)
    """
    layer = ROOT / ".cache" / "validation"
    variables = {
        "ANYGPU_CACHE_DIR": str(tmp_path),
        "LD_LIBRARY_PATH": f"{layer}/lib:{os.getenv('LD_LIBRARY_PATH', '')}".rstrip(":"),
        "VK_LAYER_PATH": f"{layer}/share/vulkan/explicit_layer.d",
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    }
    command = [sys.executable, "-c", textwrap.dedent(program)]
    ended = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    printed = ended.stdout + ended.stderr
    assert ended.returncode == 0, printed
    assert "SPV_KHR_float_controls" in printed if fault else not printed, printed
