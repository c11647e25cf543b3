"""Sets of bytes, as lists of (start, end)."""

from collections.abc import Iterable

Ranges = list[tuple[int, int]]


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """The same bytes in sorted ranges that neither touch nor are empty."""
    result: Ranges = []
    for start, end in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(result[-1][1], end)
        elif start < end:
            result.append((start, end))
    return result


def hull(ranges: Ranges) -> tuple[int, int]:
    return min(start for start, _ in ranges), max(end for _, end in ranges)


def without(ranges: Ranges, holes: Ranges) -> Ranges:
    """Both must be merged."""
    result = []
    for start, end in ranges:
        for hole_start, hole_end in holes:
            if hole_start < end and start < hole_end:
                result.append((start, hole_start))
                start = hole_end
        result.append((start, end))
    return [(start, end) for start, end in result if start < end]
