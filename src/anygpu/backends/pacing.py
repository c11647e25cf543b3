"""Cuts long work into submissions that stay well under a system's watchdog.

Windows resets a GPU that one submission holds for two seconds. Nothing can be timed before its
first run, so the cuts rest on each dispatch's estimated cost and the device's measured speed.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from anygpu.backends.base import Capabilities, Command, Copy, Dispatch

COST_OF_AN_ELEMENT = 24  # in operations, to load or store it
_BYTES_OF_AN_ELEMENT = 4
_SECONDS = 0.25  # of a submission
# What a kernel is expected to reach of the device's best, at a clock that may have dropped since.
_OF_THE_RATE, _OF_THE_BANDWIDTH = 1 / 8, 1 / 2
_SECONDS_TO_START = 20e-6  # of a dispatch


def budget(device: Capabilities) -> int:
    """The cost, in operations, that one submission may have."""
    elements = device.bandwidth * _OF_THE_BANDWIDTH / _BYTES_OF_AN_ELEMENT
    return math.ceil(_SECONDS * min(device.rate * _OF_THE_RATE, elements * COST_OF_AN_ELEMENT))


def _share(command: Command, device: Capabilities) -> float:
    if isinstance(command, Dispatch):
        return command.share + _SECONDS_TO_START / _SECONDS
    if isinstance(command, Copy):
        return 2 * command.source.size / (device.bandwidth * _OF_THE_BANDWIDTH) / _SECONDS
    return 0


def _slices(dispatch: Command) -> Iterator[Command]:
    """Workgroups are independent, so a long dispatch can start them a range at a time.

    Kernels add a parameter to their number. Only Vulkan has a base for a dispatch, and an H100
    gave wrong results with it.
    """
    if not isinstance(dispatch, Dispatch) or dispatch.share <= 1:
        yield dispatch
        return
    width, height, _ = dispatch.grid
    each = math.ceil(width * height / math.ceil(dispatch.share))
    rows, columns = max(each // width, 1), min(each, width)
    for y, x in itertools.product(range(0, height, rows), range(0, width, columns)):
        grid = min(columns, width - x), min(rows, height - y), 1
        share = dispatch.share * math.prod(grid) / (width * height)
        yield dispatch._replace(grid=grid, share=share, first_group=y * width + x)


def submissions(commands: Sequence[Command], device: Capabilities) -> list[list[Command]]:
    """There is always at least one."""
    parts: list[list[Command]] = [[]]
    filled = 0.0
    for command in itertools.chain.from_iterable(map(_slices, commands)):
        share = _share(command, device)
        if share and filled and filled + share > 1:
            parts.append([])
            filled = 0
        parts[-1].append(command)
        filled += share
    return parts
