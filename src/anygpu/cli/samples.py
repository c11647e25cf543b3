"""Inputs to time a model on: those that the user gives, and made-up ones for the rest."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from anygpu import Session, TensorInfo
from anygpu.cli import console
from anygpu.cli.inputs import find_sources, read_inputs
from anygpu.errors import InputError
from anygpu.images.picture import pictures_of
from anygpu.session.samples import Ranged, Shapes, at, made_up, names_of, ranges_in, shape_of


def _size(text: str) -> int | range:
    low, _, high = text.partition("..")
    return range(int(low), int(high) + 1) if high else int(low)


def parse_ranges(arguments: Sequence[str], inputs: Sequence[TensorInfo]) -> Ranged:
    names, sizes = names_of(inputs), {}
    for argument in arguments:
        name, _, text = argument.rpartition("=")
        parts = text.lower().split("x")
        if not name or not all(re.fullmatch(r"[0-9]{1,10}(\.\.[0-9]{1,10})?", x) for x in parts):
            raise InputError(f"--size takes NAME=128 or NAME=1x3x224x224, not {argument!r}")
        if name not in names:
            raise InputError(f"--size: the model has no size or input {name!r}; it has {names}")
        if len(parts) > 1 and all(name != info.name for info in inputs):
            raise InputError(f"--size: {name!r} is one size, not a shape")
        sizes[name] = tuple(map(_size, parts))
        if range(0) in sizes[name]:
            raise InputError(f"--size: the range in {argument!r} is empty")
    return sizes


def parse_sizes(arguments: Sequence[str], inputs: Sequence[TensorInfo]) -> Shapes:
    if ranges_in(sizes := parse_ranges(arguments, inputs)):
        raise InputError(
            "a range such as 1..512 is only for --size of `anygpu precompile` and `export`"
        )
    return at(sizes, ())


def _advice(name: str, is_input: bool) -> str:
    return f"give a file, or --size {name}={'SHAPE' if is_input else 'N'}"


def sample_inputs(
    session: Session, files: Sequence[str] | None, size_arguments: Sequence[str] | None
) -> dict[str, NDArray[Any]]:
    sizes = parse_sizes(size_arguments or [], session.inputs)
    sources = find_sources(files or [], session.inputs)
    read = read_inputs(sources, session.inputs)
    first_pages = {name: pictures_of(x)[0] for name, x in read.items() if isinstance(x, Path)}
    feeds = session.preprocess(read | first_pages)
    given: dict[str, tuple[int, ...]] = {}
    for info in (info for info in session.inputs if info.name in feeds):
        pairs = zip(info.shape or (), feeds[info.name].shape, strict=False)
        given |= {name: (size,) for name, size in pairs if isinstance(name, str)}

    missing = {
        info.name: made_up(info, shape_of(info, {**given, **sizes}, _advice))
        for info in session.inputs
        if info.name not in feeds
    }
    if missing:
        console.note(f"made up {', '.join(f'{k} {list(x.shape)}' for k, x in missing.items())}")
    return feeds | missing
