"""The memory of carried values, which grow in place and are copied for a fork."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from anygpu.backends.base import Command, Copy, Span
from anygpu.ir.dtypes import Array
from anygpu.ir.sizes import resized
from anygpu.module.module import Growth
from anygpu.runtime.device.device import Device
from anygpu.runtime.fence import Overflow
from anygpu.runtime.memory import tensor
from anygpu.runtime.memory.tensor import Tensor, as_array
from anygpu.runtime.program import Data

_MOST_ROWS = 64  # of one cache that are moved by plain copies, which need no kernel
# A cache's spare room is an eighth of its length, but a short one must not move again and again.
_SPARE_BYTES, _SPARE_ENTRIES = 1 << 20, 512


class Cache(Tensor):
    """The first `length` entries of `whole`."""

    def __init__(self, whole: Tensor, growth: Growth, length: int) -> None:
        shape = resized(whole.shape, growth.axis, length)
        memory = (whole._queue, whole._buffer, whole.memory)
        super().__init__(*memory, growth.declared, shape, whole.strides, 0, whole._stored)
        self.whole, self.growth = whole, growth


class Ragged(Tensor):
    """A cache whose sequences end in different places, so that each run makes a new one."""

    def __init__(self, x: Tensor) -> None:
        super().__init__(x._queue, x._buffer, x.memory, x.dtype, x.shape)


def _room(past: Data, growth: Growth) -> int:
    """The capacity of `past`, if it is a cache that can serve as it is."""
    if isinstance(past, Cache):
        own = past.growth
        if (own.axis, own.computed, own.stored) == (growth.axis, growth.computed, growth.stored):
            return past.whole.shape[growth.axis]
    return 0


def _capacity(pasts: Sequence[tuple[Data, Growth]], needed: int) -> int:
    if (room := max(_room(past, growth) for past, growth in pasts)) >= max(needed, 1):
        return room
    entry = max(math.prod(resized(x.shape, g.axis, g.stored.itemsize)) for x, g in pasts)
    return needed + max(
        needed // 8, min(_SPARE_BYTES // max(entry, 1), _SPARE_ENTRIES), min(needed, 16), 1
    )


def _as_stored(x: Tensor) -> Tensor:
    return Tensor(x._queue, x._buffer, x.memory, x._stored, x.shape, x.strides, x._first_byte)


def _converted(array: Array, target: Tensor) -> Array:
    with np.errstate(over="ignore"):
        converted = array.astype(target._stored, copy=False)
    if target._stored != target.dtype and (np.isinf(converted) != np.isinf(array)).any():
        raise Overflow("a carried input has values beyond float16's range")
    return converted


def _rows(x: Tensor, axis: int) -> list[Span] | None:
    """Its elements as a few runs of bytes, each with all from `axis` on, if they lie so."""
    size, inner = x._stored.itemsize, tensor.dense_strides(x.shape[axis:])
    if math.prod(x.shape[:axis]) > _MOST_ROWS or x.strides[axis:] != inner:
        return None
    starts = (sum(map(operator.mul, at, x.strides)) for at in np.ndindex(x.shape[:axis]))
    length = math.prod(x.shape[axis:]) * size
    return [Span(x._buffer, x._first_byte + start * size, length) for start in starts]


def _move(device: Device, moves: Sequence[tuple[Data, Tensor, int]]) -> None:
    """Each with the axis that it grows along."""
    commands, copies = device.commands(), list[Command]()
    for source, target, axis in moves:
        if not isinstance(source, Tensor) or source._stored != target._stored:
            source = device.tensor(_converted(as_array(source), target))
        is_ours = source._queue is device._queue is not None
        if is_ours and (sources := _rows(source, axis)) and (targets := _rows(target, axis)):
            copies += map(Copy, sources, targets)
        else:
            commands.copy(_as_stored(source), _as_stored(target))
    if copies and device._queue is not None:
        device._queue.run(copies)
    device.queue.submit(commands).wait()


def duplicates(device: Device, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A cache keeps its spare room, so that its copy is one transfer and can grow at once."""
    made: dict[str, Tensor] = {}
    moves: list[tuple[Data, Tensor, int]] = []
    for name, x in tensors.items():
        source = x.whole if isinstance(x, Cache) else x
        buffer = tensor.empty(device._queue, source.shape, source._stored)._buffer
        target = Tensor(
            device._queue, buffer, "device", source.dtype, source.shape, stored=source._stored
        )
        if 0 not in source.shape:
            moves.append((source, target, 0))
        if isinstance(x, Cache):
            made[name] = Cache(target, x.growth, x.shape[x.growth.axis])
        else:
            made[name] = Ragged(target) if isinstance(x, Ragged) else target
    if moves:
        _move(device, moves)
    return made


def reserve(
    device: Device,
    growths: Iterable[Growth],
    inputs: Mapping[str, Data],
    lengths: Sequence[int],
    coming: int,
) -> dict[str, Tensor]:
    """For each input that grows, a tensor that starts with it and has room for this run.

    So many more entries are `coming` in the next runs.
    """
    alike: dict[str, list[tuple[Data, Growth]]] = defaultdict(list)
    for growth in growths:
        alike[growth.capacity].append((inputs[growth.source], growth))

    wholes: dict[str, Tensor] = {}
    moves: list[tuple[Data, Tensor, int]] = []
    for pasts in alike.values():
        _, growth = pasts[0]
        needed = lengths[growth.after]
        capacity = max(needed, 1) if growth.is_fixed else _capacity(pasts, needed + coming)
        for past, growth in pasts:
            if isinstance(past, Cache) and _room(past, growth) == capacity:
                wholes[growth.source] = past.whole
                continue
            shape = resized(past.shape, growth.axis, capacity)
            buffer = tensor.empty(device._queue, shape, growth.stored)._buffer
            whole = wholes[growth.source] = Tensor(
                device._queue, buffer, "device", growth.computed, shape, stored=growth.stored
            )
            if 0 not in past.shape:
                moves.append((past, whole.view(past.shape, whole.strides), growth.axis))
    if moves:
        _move(device, moves)
    return wholes
