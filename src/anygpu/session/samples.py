"""Made-up inputs, for warming a model up, timing it or finding its shaders."""

import numbers
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from anygpu import limits
from anygpu.errors import InputError, host_memory
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.module.interface import TensorInfo
from anygpu.session.destinations import NOWHERE, Destinations, destinations_of
from anygpu.session.ranges import MOST_REFUSALS, Coverage

Sizes: TypeAlias = Mapping[str, int | range | Sequence[int | range]]
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]  # a dimension's has one number
Ranged: TypeAlias = Mapping[str, tuple[int | range, ...]]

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


def _is_size(size: Any) -> bool:
    if isinstance(size, range):
        return bool(size) and min(size[0], size[-1]) >= 0 and max(size[0], size[-1]) < 2**31
    return isinstance(size, numbers.Integral) and int(size) >= 0


def _checked(sizes: Any, inputs: Sequence[TensorInfo]) -> Ranged:
    if not isinstance(sizes, Mapping):
        raise InputError(f"sizes is a dict, or a list of them, not {sizes!r}")
    shapes, names = {}, names_of(inputs)
    for name, given in sizes.items():
        if name not in names:
            raise InputError(f"the model has no size or input {name!r}; it has {names}")
        is_shape = isinstance(given, list | tuple) and any(name == x.name for x in inputs)
        items = given if is_shape else [given]
        if not all(map(_is_size, items)):
            raise InputError(f"{given!r} is no size for {name!r}")
        shapes[name] = tuple(x if isinstance(x, range) else int(x) for x in items)
    return shapes


def ranges_in(sizes: Ranged) -> list[range]:
    return [x for shape in sizes.values() for x in shape if isinstance(x, range)]


def at(sizes: Ranged, point: Iterable[Any]) -> Shapes:
    """With the next size of `point` in place of each range."""
    chosen = iter(point)
    return {
        name: tuple(next(chosen) if isinstance(x, range) else x for x in shape)
        for name, shape in sizes.items()
    }


def _is_picture(info: TensorInfo, shape: tuple[int, ...]) -> bool:
    return info.kind == "image" and len(shape) == 2


def _input(info: TensorInfo, shape: tuple[int, ...]) -> Any:
    if not _is_picture(info, shape):
        return made_up(info, shape)
    from PIL import Image

    return Image.new("RGB", (shape[0], shape[1]), "grey")


class Round:
    """One of the dicts of sizes that `prepare` takes."""

    def __init__(self, sizes: Any, inputs: Sequence[TensorInfo]) -> None:
        self._sizes, self._inputs = _checked(sizes, inputs), inputs
        self._coverage = Coverage(ranges := ranges_in(self._sizes), self._shapes)
        shapes = self._shapes([x[0] for x in ranges])
        if ranges and any(_is_picture(info, shapes[info.name]) for info in inputs):
            raise InputError("ranges are for arrays; for pictures, give a list of sizes")

    def _shapes(self, point: Sequence[Any]) -> Shapes:
        sizes = at(self._sizes, point)
        return {info.name: shape_of(info, sizes) for info in self._inputs}

    def run(self, run: Callable[[dict[str, Any], Coverage], None]) -> None:
        """Sizes that the model refuses are skipped, unless it refuses all or there is no end."""
        refusals, has_run = list[InputError](), False
        for point in self._coverage.points(largest_first=True):
            shapes = self._shapes(point)
            try:
                run({x.name: _input(x, shapes[x.name]) for x in self._inputs}, self._coverage)
                self._coverage.settle()
                has_run = True
            except InputError as error:
                refusals.append(error)
            if len(refusals) > MOST_REFUSALS:
                raise refusals[0]
        if not has_run:
            raise refusals[0]


def rounds_of(sizes: Sizes | Sequence[Sizes] | None, inputs: Sequence[TensorInfo]) -> list[Round]:
    listed = sizes if isinstance(sizes, list | tuple) else [{} if sizes is None else sizes]
    return [Round(each, inputs) for each in listed]


def destinations(outputs: Mapping[str, str] | None, names: Collection[str]) -> Destinations:
    """Only words, since results of made-up inputs must not be written anywhere."""
    wanted = NOWHERE if outputs is None else destinations_of(outputs, names)
    for name, word in (outputs or {}).items():
        if not isinstance(word, str) or word not in _WORDS:
            raise InputError(f"to prepare, output {name!r} takes one of {_WORDS}, not {word!r}")
    return wanted
