"""A model's outputs as pictures."""

from collections.abc import Mapping, Sequence

import onnx_ir

from anygpu import ops
from anygpu.errors import InputError
from anygpu.images.convention import Convention, Metadata, axes_of, convention_of
from anygpu.images.format import ImageFormat
from anygpu.images.outlet import Packing, to_planes
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.session.conversion import Conversion


class ImageOutput:
    """Its `convention` is known once it has been traced, since few models declare their outputs."""

    def __init__(
        self,
        key: onnx_ir.Value,
        format: ImageFormat,
        named: bool,
        metadata: Metadata,
        channels_last: bool,
    ) -> None:
        """`named` says that the format is this output's own, and `channels_last` is the input's."""
        self.what, self.format = f"output {key.name!r}", format
        self._key, self._named, self._metadata = key, named, metadata
        self.layout, self.channels_last = format.layout if named else None, channels_last
        self._conversions: dict[Packing, Conversion] = {}
        self.convention: Convention | None = None

    def conversion(self, packing: Packing) -> Conversion:
        if packing in self._conversions:
            return self._conversions[packing]

        def convert(inputs: Mapping[str, Value]) -> Sequence[Value]:
            return self._planes(inputs["tensor"], packing)

        conversion = Conversion(f"picture {self._key.name}", convert, ["tensor"], packing.planes)
        return self._conversions.setdefault(packing, conversion.following(self._key))

    def _planes(self, x: Value, packing: Packing) -> Sequence[Value]:
        guards = x.graph.guards
        example = [guards.example(size) for size in x.shape]
        if x.rank == 2 or (x.rank == 3 and axes_of(example, self.layout) is None):
            x, example = x[..., None, :, :], [*example[:-2], 1, *example[-2:]]  # masks
            axes = axes_of(example, "nchw")
        else:
            # Sizes that never change are the better evidence of where the channels are.
            stated = [size if isinstance(size, int) else None for size in x.shape]
            axes = axes_of(stated, self.layout, self.channels_last)
            if axes is None or axes.channels is None:
                axes = axes_of(example, self.layout, self.channels_last)
        if axes is None or x.dtype not in dtypes.ALL:
            raise InputError(f"{self.what} is {x.dtype}{example}, which is not a picture")
        channels = guards.fix(x.shape[-1 if axes.channels_last else -3])
        shape = [*x.shape]
        shape[-1 if axes.channels_last else -3] = channels
        self.convention = convention_of(
            self.what, axes, x.dtype, self.format, self._metadata, self._named
        )
        return to_planes(ops.reshape(x, shape), self.convention, packing)
