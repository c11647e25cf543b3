"""What ONNX Runtime takes for device memory: addresses that stand for arrays and tensors.

An allocation is only a range of addresses. Writing makes a part of it stand for a value that never
changes, so a result is handed over without a copy. A value moves between the host and the device
only when the other side reads it: a model's input goes to the GPU with the run's own submit, and
an output that only later runs read never leaves.

The exceptions are a shared key-value cache, which is updated in place, and a host block, which is
real memory for operators that read ours directly.
"""

import itertools
import threading
from dataclasses import dataclass

import numpy as np
import onnx

from anygpu.copying import copy_into, copy_of
from anygpu.errors import InputError
from anygpu.ir.dtypes import Array
from anygpu.ops.known import LARGEST
from anygpu.ort.capi.values import TensorRef, tensor_ref
from anygpu.runtime.device.device import Device
from anygpu.runtime.memory.tensor import Tensor, as_array
from anygpu.runtime.queue import as_bytes

# An address is a block's number, then an offset. No processor has memory that high.
_OFFSET_BITS = 40
FIRST_ADDRESS = 1 << 60
_BYTE = np.dtype(np.uint8)

Data = Array | Tensor


@dataclass(slots=True)
class OutputPlacement:
    """Where one output of a group should go, to judge by who read it last time."""

    on_host: bool = True


@dataclass(slots=True, eq=False)
class _Extent:
    start: int  # an address
    end: int
    data: Data
    placement: OutputPlacement | None = None
    read_by_host: bool = False
    read_by_device: bool = False
    is_private: bool = False  # nothing else has its array, which may therefore change
    attachment: object = None  # that lasts as long as it does

    def cut(self, start: int, end: int) -> "_Extent":
        data = self.seen_as(TensorRef(start, onnx.TensorProto.UINT8, end - start))
        return _Extent(start, end, data)

    def seen_as(self, wanted: TensorRef) -> Data:
        data, skipped = self.data, wanted.address - self.start
        if not skipped and data.shape == wanted.shape and data.dtype == wanted.dtype:
            return data
        if isinstance(data, Tensor):
            memory = data._queue, data._buffer, data.memory
            return Tensor(*memory, wanted.dtype, wanted.shape, None, data._first_byte + skipped)
        return np.ndarray(wanted.shape, wanted.dtype, as_bytes(data), skipped)


@dataclass(slots=True, eq=False)
class Allocation:
    parts: list[_Extent]
    is_allocated: bool = True
    host: _Extent | None = None  # all of a host block, which is written in place


class _AllocatorState(threading.local):
    needs_host_blocks = False


thread = _AllocatorState()

_numbers = itertools.count(FIRST_ADDRESS >> _OFFSET_BITS)
_spare_numbers: list[int] = []
_blocks: dict[int, Allocation] = {}
_host_blocks: dict[int, Allocation] = {}  # by their addresses
_lock = threading.Lock()  # for writing


def allocate(allocator: int, size: int) -> int:
    if size >> _OFFSET_BITS:
        return 0
    if thread.needs_host_blocks:
        data = np.empty(size, _BYTE)
        start: int = data.ctypes.data
        _host_blocks[start] = Allocation([], host=_Extent(start, start + size, data))
        return start
    try:
        number = _spare_numbers.pop()
    except IndexError:
        number = next(_numbers)
    _blocks[number] = Allocation([])
    return number << _OFFSET_BITS


def free(allocator: int, address: int) -> None:
    block = _blocks.pop(address >> _OFFSET_BITS, None)
    if block is not None:
        block.is_allocated = False
        _spare_numbers.append(address >> _OFFSET_BITS)
        for part in block.parts:
            _forget(part)
    elif block := _host_blocks.pop(address, None):
        block.is_allocated = False


def _forget(part: _Extent) -> None:
    if part.placement is not None:
        part.placement.on_host = part.read_by_host


def _host_block_of(address: int) -> Allocation | None:
    for block in _host_blocks.copy().values():
        if block.host is not None and block.host.start <= address < block.host.end:
            return block
    return None


def block_of(address: int) -> Allocation:
    if block := _blocks.get(address >> _OFFSET_BITS) or _host_block_of(address):
        return block
    raise InputError(f"{address:#x} is not an address in the provider's memory")


def write(address: int, data: Data, placement: OutputPlacement | None = None) -> Allocation:
    """`data` is contiguous, and is not copied."""
    end = address + (data._range().size if isinstance(data, Tensor) else data.nbytes)
    block, kept = block_of(address), [_Extent(address, end, data, placement)]
    if block.host is not None:
        copy_into(as_array(block.host.cut(address, end).data), as_bytes(as_array(data)))
        return block
    with _lock:
        for part in block.parts:
            if part.end <= address or end <= part.start:
                kept.append(part)
                continue
            rests = (part.start, address), (end, part.end)
            kept += [part.cut(first, last) for first, last in rests if first < last]
            _forget(part)
        block.parts = kept
    return block


def _find(wanted: TensorRef) -> _Extent:
    """The part that holds a tensor or, if it lies across several, those joined on the host."""
    start, end = wanted.address, wanted.address + wanted.nbytes
    block = block_of(start)
    if block.host is not None:
        return block.host.cut(start, end)
    parts = block.parts
    for part in parts:
        if part.start <= start and end <= part.end:
            return part
    joined = np.zeros(end - start, _BYTE)
    for part in parts:
        first, last = max(part.start, start), min(part.end, end)
        if first < last:
            joined[first - start : last - start] = as_array(part.cut(first, last).data)
    return _Extent(start, end, joined)


def private(wanted: TensorRef) -> _Extent:
    """A tensor as an array to update in place. It is another part once anyone else has written."""
    part = _find(wanted)
    if not (part.is_private and part.seen_as(wanted) is part.data):
        write(wanted.address, np.array(as_array(part.seen_as(wanted))))
        (part := _find(wanted)).is_private = True
    return part


def read(wanted: TensorRef, device: Device) -> Data:
    """An input for a run on `device`."""
    if not wanted.nbytes:
        return np.empty(wanted.shape, wanted.dtype)
    part = _find(wanted)
    part.is_private = False
    if part.placement is not None and not part.read_by_host:
        part.placement.on_host = False
    data = part.data
    if isinstance(data, Tensor):
        if data._queue is not device._queue:
            return np.asarray(as_array(part.seen_as(wanted)))
    elif part.read_by_device and data.size > LARGEST:
        part.data = device.tensor(data)  # what is read twice will probably be read again
    part.read_by_device = True
    return part.seen_as(wanted)


def copy(source: TensorRef, target: int) -> None:
    """To the address `target`. At least one of the two is ours."""
    if source.address < FIRST_ADDRESS and (
        target >= FIRST_ADDRESS or not _host_block_of(source.address)
    ):
        write(target, copy_of(source.view))
        return
    part = _find(source)
    if target >= FIRST_ADDRESS:
        part.is_private = False
        write(target, part.seen_as(source), part.placement)
        return
    part.read_by_host = True
    if part.placement is not None:
        part.placement.on_host = True
    copy_into(
        tensor_ref(target, source.element, *source.shape).view, as_array(part.seen_as(source))
    )
