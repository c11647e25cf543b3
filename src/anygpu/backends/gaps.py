"""The free ranges of a block of memory that buffers are cut from."""

import bisect

from anygpu.backends.base import ALIGNMENT

SMALLEST_BLOCK = 4 << 20
_LARGEST_SHARED_BLOCK = 64 << 20


def aligned(size: int) -> int:
    return max(-(-size // ALIGNMENT), 1) * ALIGNMENT


def block_size(size: int, held: int) -> int:
    """Blocks grow with the bytes `held`, so that both the waste and their number stay small."""
    usual = min(max(held // 16 // ALIGNMENT * ALIGNMENT, SMALLEST_BLOCK), _LARGEST_SHARED_BLOCK)
    return size if size > usual // 2 else usual


class Gaps:
    """Each change is one assignment, so that Ctrl-C cannot lose a gap."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = [(0, size)]  # (start, end), sorted

    def is_unused(self) -> bool:
        return self._free == [(0, self.size)]

    def take(self, size: int) -> int | None:
        """The offset of a range from the smallest gap that fits."""
        free = self._free
        gaps = [(end - start, i) for i, (start, end) in enumerate(free) if end - start >= size]
        if not gaps:
            return None
        start, end = free[index := min(gaps)[1]]
        free[index : index + 1] = [(start + size, end)] if start + size < end else []
        return start

    def give_back(self, start: int, end: int) -> None:
        free = self._free
        first = last = bisect.bisect(free, (start, end))
        if last < len(free) and free[last][0] == end:
            end, last = free[last][1], last + 1
        if first and free[first - 1][1] == start:
            start, first = free[first - 1][0], first - 1
        free[first:last] = [(start, end)]
