"""Buffers, and tensors over their ranges."""

import gc

import numpy as np
import pytest

import anygpu
from tests.checking import assert_close, random

MEMORIES = ("device", "upload", "readback")


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_write_changes_only_its_own_elements(gpu_or_cpu, memory):
    buffer = gpu_or_cpu.buffer(200, memory)
    assert (buffer.size, buffer.memory) == (200, memory)
    whole, right = buffer.tensor((100,), "int16"), np.arange(100, dtype=np.int16)
    whole.write(right)

    columns = buffer.view(16, 160).tensor((3, 2), "int16", offset=32, strides=(1, 7))
    columns.write(-np.arange(6, dtype=np.int16).reshape(3, 2))
    right[24:27], right[31:34] = (0, -2, -4), (-1, -3, -5)
    whole.view((3,), offset=77).write(np.full(3, 9, np.int16))
    right[77:80] = 9
    assert_close(whole.numpy(), right)
    assert_close(columns.numpy(), -np.arange(6, dtype=np.int16).reshape(3, 2))


@pytest.mark.parametrize("memory", MEMORIES)
def test_kernels_use_any_memory_and_offset(gpu_or_cpu, memory):
    graph = anygpu.Graph()
    program = gpu_or_cpu.compile(graph, {"y": graph.input("x", (5, 3), "float16") * 2})
    info = gpu_or_cpu.info
    refused = memory != "device" and info.kind == "discrete" and "int16" not in info.features
    buffer = gpu_or_cpu.buffer(128, memory)
    whole, right = buffer.tensor((64,), "float16"), random(64, dtype="float16")
    whole.write(right)
    x = buffer.tensor((5, 3), "float16", offset=16)
    y = whole.view((5, 3), offset=23)
    if refused:  # it would take atomics across the bus
        with pytest.raises(anygpu.UnsupportedError, match="only to device memory"):
            program.run({"x": x}, {"y": y})
    else:
        program.run({"x": x}, {"y": y})
        right[23:38] = right[8:23] * 2
    assert_close(whole.numpy(), right)


def test_a_mapped_array_keeps_its_memory(gpu_or_cpu):
    tensor = gpu_or_cpu.empty((64,), memory="upload")
    array = tensor.mapped()
    array[...] = 1
    assert tensor.numpy().sum() == 64
    del tensor
    gc.collect()
    others = [gpu_or_cpu.tensor(np.zeros(64, np.float32), "upload") for _ in range(8)]
    assert (array.sum(), others[0].mapped().sum()) == (64, 0)


def test_empty_tensors(gpu_or_cpu):
    tensor = gpu_or_cpu.buffer(0).tensor((0, 3))
    tensor.write(np.zeros((0, 3), np.float32))
    assert tensor.numpy().shape == (0, 3)


MISUSE = {
    "not a multiple of 16": lambda device: device.buffer(64).tensor((1,), offset=4),
    "68 bytes at offset 0 do not lie": lambda device: device.buffer(64).tensor((17,)),
    "offset -16 do not lie": lambda device: device.buffer(64).view(32, 16).view(-16, 16),
    "not strides": lambda device: device.buffer(64).tensor((2, 2), strides=(1,)),
    "not a shape": lambda device: device.empty((-1,)),
    "does not lie within": lambda device: device.empty((8,)).view((4,), offset=5),
    "memory must be one of": lambda device: device.buffer(64, "shared"),
    "cannot have -1 bytes": lambda device: device.buffer(-1),
    "only upload and readback": lambda device: device.empty((1,)).mapped(),
    "cannot write float64": lambda device: device.empty((1,)).write(np.zeros(1)),
    "elements meet": lambda device: device.empty((4,)).view((2, 2), (1, 1)).write(random(2, 2)),
}


@pytest.mark.parametrize("message", MISUSE)
def test_misuse_is_named(gpu_or_cpu, message):
    with pytest.raises(anygpu.InputError, match=message):
        MISUSE[message](gpu_or_cpu)
