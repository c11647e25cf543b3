"""Cuts long work into submissions that stay well under a system's watchdog.

Windows resets a GPU that one submission holds for two seconds. Nothing can be timed before its
first run, so the cuts rest on an estimate, for a device that is slow among its kind.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from anygpu.backends.base import Capabilities, Command, Copy, DeviceInfo, Dispatch

_SECONDS = 0.25  # of a submission
_OPERATIONS_A_SECOND = {"discrete": 25e9}  # on each core
_OTHER_OPERATIONS_A_SECOND = 8e9
_COPIED_BYTES_A_SECOND = 4e9
_SECONDS_TO_START = 20e-6  # of a dispatch


def budget(info: DeviceInfo, capabilities: Capabilities) -> int:
    """The cost, in operations, that one submission may have."""
    rate = _OPERATIONS_A_SECOND.get(info.kind, _OTHER_OPERATIONS_A_SECOND)
    return round(_SECONDS * rate * capabilities.cores)


def _share(command: Command) -> float:
    if isinstance(command, Dispatch):
        return command.share + _SECONDS_TO_START / _SECONDS
    if isinstance(command, Copy):
        return command.source.size / _COPIED_BYTES_A_SECOND / _SECONDS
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


def submissions(commands: Sequence[Command]) -> list[list[Command]]:
    """There is always at least one."""
    parts: list[list[Command]] = [[]]
    filled = 0.0
    for command in itertools.chain.from_iterable(map(_slices, commands)):
        share = _share(command)
        if share and filled and filled + share > 1:
            parts.append([])
            filled = 0
        parts[-1].append(command)
        filled += share
    return parts
