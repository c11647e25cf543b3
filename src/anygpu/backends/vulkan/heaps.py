"""Chooses the types of memory that a block may come from, within the heaps' budgets."""

from collections.abc import Mapping

from anygpu.backends.base import Memory
from anygpu.backends.vulkan import constants as c
from anygpu.backends.vulkan.adapter import Adapter
from anygpu.errors import OutOfMemoryError

_LOCAL = c.MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_MAPPED = c.MEMORY_PROPERTY_HOST_VISIBLE_BIT | c.MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = c.MEMORY_PROPERTY_HOST_CACHED_BIT
_ORDINARY = _LOCAL | _MAPPED | _CACHED  # the other flags need features of their own

# The flags that each kind of memory needs, and the flags that it would best have.
_FLAGS = {
    Memory.DEVICE: (_LOCAL, _LOCAL),
    Memory.MAPPED_DEVICE: (_LOCAL | _MAPPED, _LOCAL | _MAPPED),
    Memory.UPLOAD: (_MAPPED, _MAPPED | _CACHED),
    Memory.READBACK: (_MAPPED, _MAPPED | _CACHED),
}


def best_of_each_heap(adapter: Adapter, memory: Memory, allowed: int) -> dict[int, int]:
    required, best = _FLAGS[memory]
    if adapter.shares_memory():  # its own heap may be a small part of what it can use as well
        required &= ~_LOCAL
    ranked = sorted(
        (best & ~flags & _LOCAL, (flags ^ best).bit_count(), index, kind.heapIndex)
        for index, kind in enumerate(adapter.memory_types)
        if allowed >> index & 1
        and (flags := kind.propertyFlags) & required == required
        and not flags & ~_ORDINARY
    )
    types: dict[int, int] = {}
    for *_, index, heap in ranked:
        types.setdefault(heap, index)
    return types


def types_with_room(
    adapter: Adapter, memory: Memory, allowed: int, size: int, held: Mapping[int, int]
) -> list[int]:
    """The best first. `allowed` has a bit for each type, and `held` our bytes in each heap.

    Beyond its budget a driver may still allocate, and the system would then page without a word.
    """
    types = best_of_each_heap(adapter, memory, allowed)
    if adapter.info.kind == "software":  # whose heap is only a figure
        return list(types.values())
    sizes = (heap.size - held.get(i, 0) for i, heap in enumerate(adapter.memory_heaps))
    room = adapter.budgets() or list(sizes)
    if fitting := [index for heap, index in types.items() if size <= room[heap]]:
        return fitting
    left = max([0, *(room[heap] for heap in types)])
    raise OutOfMemoryError(
        f"out of memory: {size:,} more bytes are needed, and the device has {left:,} left"
    )
