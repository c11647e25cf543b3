"""A model's inputs that can take pictures, and the conversions that bring pictures to them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from anygpu.errors import InputError
from anygpu.images import host, intake
from anygpu.images.convention import Axes, Convention, Metadata, axes_of, convention_of
from anygpu.images.format import ImageFormat
from anygpu.images.jobs import Data, Executor
from anygpu.images.picture import Picture, is_picture, is_pixels, pictures_of
from anygpu.images.placement import Placement
from anygpu.ir import dtypes
from anygpu.module.interface import TensorInfo
from anygpu.onnx.conversion import Conversion


class Pictures(NamedTuple):
    items: Sequence[Picture]
    listed: bool  # whether the caller gave a list or several pages, and so expects a list


class Feeder:
    """Converts pictures by one convention. `target` is the model's input that they are for."""

    def __init__(self, label: str, convention: Convention, target: str | None) -> None:
        self.label, self.convention, self._target = label, convention, target
        self._conversions: dict[intake.Intake, Conversion] = {}

    def __call__(
        self, executor: Executor, pictures: Sequence[Picture], placements: Sequence[Placement]
    ) -> tuple[Conversion, Data]:
        if executor.device.capabilities is None:
            filter = self.convention.format.filter
            pairs = [host.resized(*x, filter) for x in zip(pictures, placements, strict=True)]
            pictures, placements = zip(*pairs, strict=True)
        kind, tables = intake.tables(pictures, placements, self.convention)
        conversion = self._conversions.get(kind)
        conversion = conversion or self._conversions.setdefault(kind, self._new(kind, [*tables]))
        return conversion, {key: tables[name] for name, key in conversion.inputs.items()}

    def _new(self, kind: intake.Intake, tables: Sequence[str]) -> Conversion:
        conversion = Conversion(
            self.label,
            f"{kind} {self.convention.settings}",
            lambda x: [intake.to_tensor(kind, self.convention, x)],
            tables,
            ["tensor"],
        )
        dimensions = intake.dimensions(kind, self.convention, self.label)
        conversion.dimensions = {key: dimensions[name] for name, key in conversion.inputs.items()}
        conversion.target = self._target
        return conversion


class ImageInput:
    """Any input has one. It finds out what the input needs only when a picture comes."""

    def __init__(self, info: TensorInfo, format: ImageFormat | None, metadata: Metadata) -> None:
        self.info, self._metadata = info, metadata
        self._format = format or ImageFormat()
        self._stated = format is not None
        self.axes: Axes | None = None
        if info.dtype in dtypes.FLOATS or info.dtype in (dtypes.uint8, dtypes.int8):
            self.axes = axes_of(info.shape, self._format.layout)

    @property
    def expects_pictures(self) -> bool:
        """Whether its shape or the caller says so. An input of any shape merely may take them."""
        return self.axes is not None and (self._stated or isinstance(self.axes.channels, int))

    @functools.cached_property
    def feeder(self) -> Feeder:
        name, dtype, shape = self.info.name, self.info.dtype, self.info.shape
        if self.axes is None or dtype is None:
            takes = self.info.type if shape is None else f"{dtype} of shape {list(shape)}"
            raise InputError(f"input {name!r} takes {takes}, which is not a picture")
        fixed = (self.axes.width, self.axes.height)
        for side, chosen in zip(fixed, self._format.size or (), strict=False):
            if isinstance(side, int) and side != chosen:
                size = self._format.size
                raise InputError(
                    f"input {name!r} is fixed at {fixed}, so its size cannot be {size}"
                )
        what = f"input {name!r}"
        convention = convention_of(what, self.axes, dtype, self._format, self._metadata, "tensor")
        if dtype.kind in "iu":
            (least, most), limits = convention.extremes, np.iinfo(dtype)
            if least < limits.min - 0.5 or most > limits.max + 0.5:
                raise InputError(
                    f"{what} is {dtype}, which cannot hold the {least:.4g}..{most:.4g} that its "
                    "range, mean and std make of a picture"
                )
        return Feeder(f"image {name}", convention, self.info.name)

    @functools.cached_property
    def tile_feeder(self) -> Feeder:
        convention = self.feeder.convention
        format = replace(convention.format, fit="tile", centre=1)
        return Feeder(self.feeder.label, replace(convention, format=format), self.info.name)

    @functools.cached_property
    def alpha_feeder(self) -> Feeder:
        return Feeder(f"alpha of {self.info.name}", self.feeder.convention.for_alpha(), None)

    def pictures(self, given: Any, fits: Callable[[Any], bool]) -> Pictures | None:
        """None if `given` is no picture. An array that `fits` the input as it is, is none."""
        if isinstance(given, Pictures):
            return given
        if self.info.dtype is None or self.info.dtype.kind == "O":
            return None
        listed = isinstance(given, list | tuple) or (
            isinstance(given, np.ndarray) and given.ndim == 4
        )
        items = given if listed else [given]
        first = items[0] if len(items) else None
        if not (is_picture(first) or (self.expects_pictures and is_pixels(first))) or fits(given):
            return None
        _ = self.feeder  # an input that takes no picture says so before any file is read
        try:
            pictures = [page for item in items for page in pictures_of(item)]
        except InputError as error:
            raise InputError(f"input {self.info.name!r}: {error}") from error.__cause__
        return Pictures(pictures, listed or len(pictures) > 1)
