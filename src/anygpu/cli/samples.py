"""Inputs to time a model on: those that the user gives, and made-up ones for the rest."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu import Session, TensorInfo
from anygpu.cli import console
from anygpu.cli.inputs import find_sources, read_inputs
from anygpu.errors import InputError
from anygpu.ir import dtypes

Sizes = Mapping[str, tuple[int, ...]]


def _parse(arguments: Sequence[str], inputs: Sequence[TensorInfo]) -> Sizes:
    dimensions = [size for info in inputs for size in info.shape or () if isinstance(size, str)]
    names = list(dict.fromkeys([*dimensions, *(info.name for info in inputs)]))
    sizes = {}
    for argument in arguments:
        name, _, text = argument.rpartition("=")
        numbers = text.lower().split("x")
        if not name or not all(number.isascii() and number.isdigit() for number in numbers):
            raise InputError(f"--size takes NAME=128 or NAME=1x3x224x224, not {argument!r}")
        if name not in names:
            raise InputError(f"--size: the model has no size or input {name!r}; it has {names}")
        if len(numbers) > 1 and all(name != info.name for info in inputs):
            raise InputError(f"--size: {name!r} is one size, not a shape")
        sizes[name] = tuple(map(int, numbers))
    return sizes


def _shape(info: TensorInfo, sizes: Sizes) -> tuple[int, ...]:
    if info.name in sizes:
        return sizes[info.name]
    if info.shape is None:
        raise InputError(
            f"input {info.name!r} has no shape: give a file, or --size {info.name}=SHAPE"
        )
    shape = []
    for axis, size in enumerate(info.shape):
        if isinstance(size, int):
            shape.append(size)
        elif size is not None and size in sizes:
            shape.append(sizes[size][0])
        elif axis == 0 and len(info.shape) > 1:  # the batch
            shape.append(1)
        else:
            advice = f"{size}=N" if size else f"{info.name}=SHAPE"
            raise InputError(
                f"axis {axis} of input {info.name!r} has no fixed size: "
                f"give a file, or --size {advice}"
            )
    return tuple(shape)


def _made_up(info: TensorInfo, shape: tuple[int, ...]) -> NDArray[Any]:
    """Integers are ones, which serve as token ids and as masks alike."""
    if info.dtype is None or info.dtype.kind == "O":
        raise InputError(f"input {info.name!r} is no tensor of numbers, so it cannot be made up")
    try:
        if info.dtype in dtypes.FLOATS:
            return np.random.default_rng(0).random(shape, np.float32).astype(info.dtype)
        return np.ones(shape, info.dtype)
    except ValueError as error:
        raise InputError(f"input {info.name!r} cannot have shape {list(shape)}: {error}") from None


def sample_inputs(
    session: Session, files: Sequence[str] | None, size_arguments: Sequence[str] | None
) -> dict[str, NDArray[Any]]:
    sizes = _parse(size_arguments or [], session.inputs)
    sources = find_sources(files or [], session.inputs)
    feeds = session.preprocess(read_inputs(sources, session.inputs))
    given: dict[str, tuple[int, ...]] = {}
    for info in (info for info in session.inputs if info.name in feeds):
        pairs = zip(info.shape or (), feeds[info.name].shape, strict=False)
        given |= {name: (size,) for name, size in pairs if isinstance(name, str)}

    missing = {
        info.name: _made_up(info, _shape(info, {**given, **sizes}))
        for info in session.inputs
        if info.name not in feeds
    }
    if missing:
        console.note(f"made up {', '.join(f'{k} {list(x.shape)}' for k, x in missing.items())}")
    return feeds | missing
