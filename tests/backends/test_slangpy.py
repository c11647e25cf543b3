"""What only the SlangPy backend does. `pytest --device slangpy-vulkan` runs the rest on it."""

import itertools
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import slangpy as spy

import anygpu
from anygpu.backends.base import Barrier, Copy, Memory, Span
from anygpu.backends.slangpy import ranges
from anygpu.runtime.queue import Queue
from tests import tested

NAME = "slangpy-vulkan" if tested.is_native() else tested.name()


@pytest.fixture
def queue() -> Queue:
    return anygpu.Device(NAME)._queue


def filled(queue, data):
    span = Span(queue.backend.allocate(data.size, Memory.DEVICE), 0, data.size)
    queue.upload([(data, span)])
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
