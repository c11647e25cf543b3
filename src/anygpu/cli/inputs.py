"""Match files on the command line to a model's inputs, and read them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anygpu import TensorInfo
from anygpu.cli.arrays import read_npy, read_npz
from anygpu.errors import InputError


@dataclass(frozen=True)
class Source:
    """A file, and the input that it is for if the user named one."""

    path: Path
    name: str | None = None


def find_sources(arguments: Sequence[str], inputs: Sequence[TensorInfo]) -> list[Source]:
    """Split each argument of the form NAME=FILE. Either part may itself hold an equals sign."""
    sources = []
    for argument in arguments:
        names = [info.name for info in inputs if argument.startswith(f"{info.name}=")]
        if names:
            name = max(names, key=len)
            sources.append(Source(Path(argument[len(name) + 1 :]).expanduser(), name))
        elif "=" in argument and not os.path.exists(argument):
            raise InputError(
                f"{argument} is not a file, and the model has no input named "
                f"{argument.partition('=')[0]!r}; {_what_it_takes(inputs)}"
            )
        else:
            sources.append(Source(Path(argument)))
    return sources


def read_inputs(sources: Sequence[Source], inputs: Sequence[TensorInfo]) -> dict[str, Any]:
    """Read named files and archives first; the rest fill the remaining inputs in order."""
    feeds: dict[str, Any] = {}

    def add(name: str, array: Any) -> None:
        if name in feeds:
            raise InputError(f"input {name!r} is given twice")
        feeds[name] = array

    unnamed = []
    for source in sources:
        if source.name is not None:
            add(source.name, _read(source.path, source.name))
        elif source.path.suffix.lower() == ".npz":
            for name, array in read_npz(source.path).items():
                add(name, array)
        else:
            unnamed.append(source.path)

    remaining = [info for info in inputs if info.name not in feeds]
    if len(unnamed) > len(remaining):
        raise InputError(
            f"the model has no input left for {unnamed[len(remaining)]}; {_what_it_takes(inputs)}"
        )
    for path, info in zip(unnamed, remaining, strict=False):
        add(info.name, _read(path, info.name))
    return feeds


def _read(path: Path, name: str) -> Any:
    """A picture stays a path, which a session reads."""
    match path.suffix.lower():
        case ".npy":
            return read_npy(path)
        case ".npz":
            arrays = read_npz(path)
            if name in arrays:
                return arrays[name]
            if len(arrays) == 1:
                return next(iter(arrays.values()))
            raise InputError(f"{path} has no array named {name!r}; it has {list(arrays)}")
        case _:
            return path


def _what_it_takes(inputs: Sequence[TensorInfo]) -> str:
    return f"it takes {', '.join(repr(info.name) for info in inputs) or 'none'}"
