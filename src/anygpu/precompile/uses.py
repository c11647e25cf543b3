"""The sizes at which a model may be run, and the forms that its inputs and outputs may take."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from anygpu.images.convention import axes_of
from anygpu.images.video import VideoFrame
from anygpu.module.interface import TensorInfo
from anygpu.session.samples import Shapes, made_up, shape_of

Inputs = dict[str, Any]

# Batches and other sizes that get the best kernels.
USUAL = [(1, 224), (1, 32), (16, 128), (1, 1024)]
# What stands for a size whose range is not declared. Guards compare sizes with each other and
# with small numbers, and test for multiples.
BATCHES = (1, 2, 3, 4, 5, 7, 8, 16, 32, 300)
SIZES = (*range(1, 10), *(2**n + step for n in range(4, 15) for step in (-1, 0, 1)), 224, 1056)


def _sum_of(name: str, sizes: Mapping[str, int]) -> int | None:
    """Exporters give a mask such a name as `past_length + length`."""
    terms = [term.strip() for term in re.split(r"\+", name)]
    if len(terms) > 1 and all(term.isdecimal() or term in sizes for term in terms):
        return sum(int(term) if term.isdecimal() else sizes[term] for term in terms)
    return None


def shapes_at(
    inputs: Sequence[TensorInfo], batch: int, size: Callable[[], int], given: Shapes | None = None
) -> Shapes:
    """Each input's shape. `size` gives each open size that is neither `given` nor a batch."""
    given = given or {}
    named = {name: shape[0] for name, shape in given.items()}

    def chosen(info: TensorInfo, axis: int, declared: int | str | None) -> int:
        if isinstance(declared, int):
            return declared
        if declared is not None and declared in named:
            return named[declared]
        fresh = batch if axis == 0 and len(info.shape or ()) > 1 else size()
        return fresh if declared is None else named.setdefault(declared, fresh)

    shaped = [(x, [*enumerate(x.shape)]) for x in inputs if x.shape is not None]
    shapes = {x.name: [chosen(x, *axis) for axis in axes] for x, axes in shaped}
    for info, axes in shaped:
        for axis, declared in axes:
            if isinstance(declared, str) and (total := _sum_of(declared, named)) is not None:
                shapes[info.name][axis] = total
    return {**{name: tuple(shape) for name, shape in shapes.items()}, **given}


def open_sizes(inputs: Sequence[TensorInfo], given: Shapes) -> int:
    """How many `shapes_at` asks for."""
    shapes_at(inputs, 1, (counter := itertools.count()).__next__, given)
    return next(counter)


def elements(inputs: Sequence[TensorInfo], shapes: Shapes) -> int:
    return sum(math.prod(shape_of(info, shapes)) for info in inputs)


class Use(NamedTuple):
    """One way to call a model."""

    picture: str | None = None  # the form of those in image inputs
    resized: bool = False
    output: str | None = None  # the form of image outputs

    def inputs(
        self,
        infos: Sequence[TensorInfo],
        shapes: Shapes,
        computes: bool,
        random: np.random.Generator,
    ) -> Inputs:
        made: Inputs = {}
        for info in infos:
            shape = shape_of(info, shapes)
            axes = axes_of(shape, None) if self.picture and info.kind == "image" else None
            if axes is None:
                blank = not computes and info.dtype is not None and info.dtype.kind == "f"
                made[info.name] = np.zeros(shape, info.dtype) if blank else made_up(info, shape)
                continue
            batch, width, height = (int(x or 1) for x in (axes.batch, axes.width, axes.height))
            if self.resized:
                width, height = (int(x * random.uniform(0.2, 2.2)) + 1 for x in (width, height))
            picture = self._picture(width, height)
            made[info.name] = picture if batch == 1 else [picture] * batch
        return made

    def _picture(self, width: int, height: int) -> Any:
        if self.picture == "nv12":
            return _frame("nv12", width + width % 2, height + height % 2)
        return Image.new(f"{self.picture}", (width, height))


def _frame(format: Any, width: int, height: int) -> VideoFrame:
    size = width * height * 3 // 2 if format == "nv12" else width * height * 4
    return VideoFrame(np.zeros(size, np.uint8), width, height, format)


def destinations(use: Use, names: Sequence[str]) -> dict[str, Any] | None:
    """A frame of the wrong size is refused only after the run, which has planned it by then."""
    if use.output is None:
        return None
    is_word = use.output in ("image", "pixels")
    return {name: use.output if is_word else _frame(use.output, 2, 2) for name in names}


def uses_of(takes_pictures: bool, gives_pictures: bool) -> Iterator[Use]:
    """Files, Pillow's images, arrays of bytes and packed video frames all take the RGB route."""
    words = ["image", "pixels"] if gives_pictures else []
    yield from (Use(output=word) for word in words)
    if takes_pictures:
        for resized in (False, True):
            yield from (Use("RGB", resized, word) for word in [None, *words])
            yield Use("nv12", resized, "nv12" if gives_pictures else None)
            yield from (Use("RGBA", resized, "image") for _ in words[:1])
            yield from (Use("RGB", resized, "bgra") for _ in words[:1])
