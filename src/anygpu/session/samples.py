"""Made-up inputs, for warming a model up, timing it or finding its shaders."""

import functools
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from anygpu import limits
from anygpu.errors import InputError, host_memory
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.module.interface import TensorInfo
from anygpu.session.destinations import NOWHERE, Destinations, destinations_of

Sizes: TypeAlias = Mapping[str, int | Sequence[int]]
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]  # a dimension's has one number

_WORDS = ("array", "tensor", "image", "pixels")


def _advice(name: str, is_input: bool) -> str:
    return f"give {name!r} {'a shape' if is_input else 'a number'} in `sizes`"


def shape_of(
    info: TensorInfo, sizes: Shapes, advice: Callable[[str, bool], str] = _advice
) -> tuple[int, ...]:
    if info.name in sizes:
        return sizes[info.name]
    if info.shape is None:
        raise InputError(f"input {info.name!r} has no shape: {advice(info.name, True)}")
    shape = []
    for axis, size in enumerate(info.shape):
        if isinstance(size, int):
            shape.append(size)
        elif size is not None and size in sizes:
            shape.append(sizes[size][0])
        elif axis == 0 and len(info.shape) > 1:  # the batch
            shape.append(1)
        else:
            raise InputError(
                f"axis {axis} of input {info.name!r} has no fixed size: "
                f"{advice(size or info.name, not size)}"
            )
    return tuple(shape)


def made_up(info: TensorInfo, shape: tuple[int, ...]) -> Array:
    """Integers are ones, which serve as token ids and as masks alike."""
    if info.dtype is None or info.dtype.kind == "O":
        raise InputError(f"input {info.name!r} is no tensor of numbers, so it cannot be made up")
    try:
        from anygpu.onnx.bounds import check_elements

        check_elements(shape, limits.MOST_HOST_ELEMENTS)
        with host_memory():
            if info.dtype in dtypes.FLOATS:
                return np.random.default_rng(0).random(shape, np.float32).astype(info.dtype)
            return np.ones(shape, info.dtype)
    except ValueError as error:
        raise InputError(f"input {info.name!r} cannot have shape {list(shape)}: {error}") from None


def names_of(inputs: Sequence[TensorInfo]) -> list[str]:
    dimensions = [size for info in inputs for size in info.shape or () if isinstance(size, str)]
    return list(dict.fromkeys([*dimensions, *(info.name for info in inputs)]))


def _checked(sizes: Any, inputs: Sequence[TensorInfo]) -> Shapes:
    if not isinstance(sizes, Mapping):
        raise InputError(f"sizes is a dict, or a list of them, not {sizes!r}")
    shapes, names = {}, names_of(inputs)
    for name, given in sizes.items():
        if name not in names:
            raise InputError(f"the model has no size or input {name!r}; it has {names}")
        is_shape = isinstance(given, list | tuple) and any(name == x.name for x in inputs)
        items = given if is_shape else [given]
        if not all(isinstance(x, numbers.Integral) and int(x) >= 0 for x in items):
            raise InputError(f"{given!r} is no size for {name!r}")
        shapes[name] = tuple(map(int, items))
    return shapes


def _inputs(inputs: Sequence[TensorInfo], shapes: Shapes) -> dict[str, Any]:
    made: dict[str, Any] = {}
    for info in inputs:
        shape = shape_of(info, shapes)
        if info.kind == "image" and len(shape) == 2:
            from PIL import Image

            made[info.name] = Image.new("RGB", (shape[0], shape[1]), "grey")
        else:
            made[info.name] = made_up(info, shape)
    return made


def rounds_of(
    sizes: Sizes | Sequence[Sizes] | None, inputs: Sequence[TensorInfo]
) -> list[Callable[[], dict[str, Any]]]:
    """For each set of sizes, a function that makes its inputs."""
    listed = sizes if isinstance(sizes, list | tuple) else [{} if sizes is None else sizes]
    return [functools.partial(_inputs, inputs, _checked(each, inputs)) for each in listed]


def destinations(outputs: Mapping[str, str] | None, names: Collection[str]) -> Destinations:
    """Only words, since results of made-up inputs must not be written anywhere."""
    wanted = NOWHERE if outputs is None else destinations_of(outputs, names)
    for name, word in (outputs or {}).items():
        if not isinstance(word, str) or word not in _WORDS:
            raise InputError(f"to prepare, output {name!r} takes one of {_WORDS}, not {word!r}")
    return wanted
