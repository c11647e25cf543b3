"""A model's outputs as pictures."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from anygpu import ops
from anygpu.errors import InputError
from anygpu.images.convention import Axes, Convention, Metadata, Scope, axes_of, convention_of
from anygpu.images.format import ImageFormat
from anygpu.images.outlet import Packing, to_planes
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Shape
from anygpu.module.interface import TensorInfo
from anygpu.onnx.conversion import Conversion
from anygpu.onnx.loading import LoadedModel

_Span = tuple[float, float]
_USUAL_SPANS = ((0, 1), (-1, 1), (0, 255))


class ImageOutput:
    """Its `convention` is known once it has been traced, since few models declare their outputs."""

    def __init__(
        self,
        model: LoadedModel,
        info: TensorInfo,
        format: ImageFormat,
        scope: Scope,
        metadata: Metadata,
        input_channels_last: bool,
    ) -> None:
        self.what = f"output {info.name!r}"
        self._model, self._info, self._metadata = model, info, metadata
        self._format, self._scope, self._prefer_last = format, scope, input_channels_last
        self._layout = None if scope == "model" else format.layout
        self._conversions: dict[tuple[Packing, bool], Conversion] = {}
        self.convention: Convention | None = None

    def sides(self, rank: int) -> list[tuple[int, int]]:
        """The axes that may be its height and its width, with the likelier pair first."""
        first, last = (rank - 2, rank - 1), (rank - 3, rank - 2)
        if rank not in (3, 4):
            return [first] if rank == 2 else []
        if self._layout:
            return [last if self._layout == "nhwc" else first]
        return [last, first] if self._prefer_last else [first, last]

    def conversion(self, packing: Packing, several: bool) -> Conversion:
        """For a run on `several` pictures, three axes are a mask for each."""
        info = self._info
        if info.kind not in ("tensor", "image") or info.dtype == object:
            raise InputError(f"{self.what} is {info.type}, which is not a picture")
        masks = several and not self._layout and len(info.shape or ()) != 4
        if (packing, masks) in self._conversions:
            return self._conversions[packing, masks]

        def convert(inputs: Mapping[str, Value]) -> Sequence[Value]:
            x, convention = self.as_images(inputs["tensor"], masks)
            conversion.note = msgspec.msgpack.encode((convention.axes, x.dtype.name, self._span))
            return to_planes(x, convention, packing)

        settings = repr((packing, masks, self._format, self._scope, self._prefer_last))
        conversion = Conversion(
            f"picture {info.name}", settings, convert, ["tensor"], packing.planes
        )
        conversion.source = info.name
        return self._conversions.setdefault((packing, masks), conversion)

    def recall(self, conversion: Conversion) -> None:
        """Learn the convention from a conversion that was traced in an earlier process."""
        if self.convention is None and conversion.note is not None:
            axes, dtype, self._span = msgspec.msgpack.decode(
                conversion.note, type=tuple[Axes, str, _Span]
            )
            self.convention = self._convention(axes, np.dtype(dtype))

    @functools.cached_property
    def _span(self) -> _Span:
        from anygpu.onnx.spans import span_of

        outputs = self._model.parsed().ir.graph.outputs
        low, high = span_of(next(x for x in outputs if x.name == self._info.name))
        return float(low), float(high)

    def as_images(self, x: Value, masks: bool = False) -> tuple[Value, Convention]:
        """The traced output with an axis of channels, and how it holds pictures."""
        sizes = [x.graph.guards.example(size) for size in x.shape]
        axes = None if masks and x.rank == 3 else self._axes(x.shape, sizes)
        if axes is None and x.rank in (2, 3):  # masks have no axis for channels
            x = x[..., None, :, :]
            axes = axes_of([*sizes[:-2], 1, *sizes[-2:]], "nchw")
        if axes is None or x.dtype not in dtypes.ALL:
            raise InputError(f"{self.what} is {x.dtype}{sizes}, which is not a picture")

        shape, channels = [*x.shape], -1 if axes.channels_last else -3
        shape[channels] = x.graph.guards.fix(shape[channels])
        self.convention = self._convention(axes, x.dtype)
        return ops.reshape(x, shape), self.convention

    def _convention(self, axes: Axes, dtype: dtypes.DType) -> Convention:
        """Levels that the model's last nodes show go before those that were meant for inputs."""
        format, scope = self._format, self._scope
        given = convention_of(self.what, axes, dtype, format, self._metadata, scope)
        plain = replace(format, range=None, mean=0, std=1)
        if dtype not in dtypes.FLOATS or (scope != "model" and format != plain):
            return given
        span = self._span
        # A model may well have learnt to keep a last Tanh within 0..1.
        if span not in _USUAL_SPANS or (span == (-1, 1) and given.extremes == (0, 1)):
            return given
        own = replace(plain, range=span)
        return convention_of(self.what, axes, dtype, own, self._metadata, scope)

    def _axes(self, shape: Shape, sizes: Sequence[int | None]) -> Axes | None:
        """A side can be 1, 3 or 4 too, so the sizes that never change are the better evidence."""
        known = self._info.shape or ()
        if len(known) != len(shape) or not any(isinstance(size, int) for size in known[-3:]):
            known = tuple(size if isinstance(size, int) else None for size in shape)
        # A classifier's [batch, 1000, 1, 1] is no column of grey.
        layout = self._layout or ("nchw" if known[2:] == (1, 1) and not self._prefer_last else None)
        stated = axes_of(known, layout, self._prefer_last)
        if stated is not None and isinstance(stated.channels, int):
            return axes_of(sizes, "nhwc" if stated.channels_last else "nchw")
        if stated is None and len(shape) == 4:  # such as [batch, 21, height, width]
            return None
        return axes_of(sizes, self._layout, self._prefer_last)
