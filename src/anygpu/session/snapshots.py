"""Copies of a call's arguments, for a run that is made later."""

import array
import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from anygpu import files
from anygpu.errors import InputError, host_memory
from anygpu.images.decoding import ReadFile, is_pillow
from anygpu.images.delivery import is_path
from anygpu.images.inputs import Pictures
from anygpu.images.picture import pictures_of
from anygpu.images.video import VideoFrame
from anygpu.ir.dtypes import refuse_masked
from anygpu.session.feeds import Feeds


def snapshot(data: Any) -> Any:
    """A copy of a checked input, which the caller cannot change. A tensor stays where it is."""
    if isinstance(data, Pictures):
        return data._replace(items=[picture.copy() for picture in data.items])
    if isinstance(data, VideoFrame) or is_pillow(data):
        return pictures_of(data)[0].copy()
    if isinstance(data, list | tuple):
        return [snapshot(item) for item in data]
    if isinstance(data, Mapping):
        return dict(data)
    if hasattr(data, "__array__") or isinstance(data, array.array | memoryview):
        with host_memory():
            return np.asarray(data).copy()
    return data


def _is_file(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def _read_now(path: str | os.PathLike[str], unwritten: Collection[Path]) -> os.PathLike[str]:
    absolute = Path(path).absolute()
    with host_memory(), contextlib.suppress(OSError, ValueError):  # the run will report it
        if files.resolved(absolute) not in unwritten and absolute.is_file():
            return ReadFile(str(absolute), absolute.read_bytes())
    return absolute


def snapshot_input(feeds: Feeds, name: str, given: Any, unwritten: Collection[Path]) -> Any:
    """A file is read now and decoded later, unless an earlier run has yet to write it."""
    is_list = isinstance(given, list | tuple)
    items = given if is_list else [given]
    try:
        if not feeds.takes_numbers(name) or not any(map(_is_file, items)):
            return snapshot(feeds.one(name, given))
        refuse_masked(given, name)
        kept = [_read_now(x, unwritten) if _is_file(x) else snapshot(x) for x in items]
    except InputError:  # the run will report it, through its future
        return given
    return kept if is_list else kept[0]


def anchored(destination: Any) -> Any:
    """The same destination, or dict of them, from any working folder."""
    if isinstance(destination, Mapping):
        return {name: anchored(item) for name, item in destination.items()}
    if isinstance(destination, list | tuple):
        return [anchored(item) for item in destination]
    is_relative = is_path(destination) and not Path(destination).is_absolute()
    return Path(destination).absolute() if is_relative else destination
