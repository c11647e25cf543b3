"""Operators that rearrange, cut and pad."""

from collections.abc import Sequence

from anygpu import limits, ops
from anygpu.errors import InputError, ModelError
from anygpu.ir import sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.onnx import host
from anygpu.onnx.registry import Context, operator
from anygpu.ops import views
from anygpu.ops._checks import axis_of
from anygpu.ops.patterns import diagonal_numbers


@operator("Identity", "OptionalGetElement")
def identity(x: Value) -> Value:
    return x


@operator("OptionalHasElement")
def has_element(x: Value | None = None, *, context: Context) -> Value:
    return context.graph.constant(x is not None)


@operator("Reshape", since=5)
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    guards, wanted = x.graph.guards, list(host.sizes_of(shape))
    for axis, size in enumerate(wanted):
        if size in x.shape[axis : axis + 1] or guards.at_most(0 if allowzero else 1, size):
            continue
        wanted[axis] = guards.fix(size)
        if wanted[axis] == 0 and axis < x.rank:
            wanted[axis] = x.shape[axis]
    return ops.reshape(x, wanted)


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    return views.flatten(x, axis)


@operator("Squeeze")
def squeeze_by_attribute(x: Value, *, axes: tuple[int, ...] = ()) -> Value:
    return ops.squeeze(x, axes or None)


@operator("Squeeze", since=13)
def squeeze(x: Value, axes: Value | None = None) -> Value:
    return ops.squeeze(x, None if axes is None else host.ints_of(axes))


@operator("Unsqueeze")
def unsqueeze_by_attribute(x: Value, *, axes: tuple[int, ...]) -> Value:
    return ops.expand_dims(x, axes)


@operator("Unsqueeze", since=13)
def unsqueeze(x: Value, axes: Value) -> Value:
    return ops.expand_dims(x, host.ints_of(axes))


@operator("Transpose")
def transpose(x: Value, *, perm: tuple[int, ...] | None = None) -> Value:
    return ops.transpose(x, perm)


@operator("Expand")
def expand(x: Value, shape: Value) -> Value:
    return ops.broadcast_to(x, views.broadcast_shape(x, host.sizes_of(shape)))


@operator("Tile", since=6)
def tile(x: Value, repeats: Value) -> Value:
    return ops.tile(x, host.sizes_of(repeats))


@operator("Concat")
def concat(*parts: Value, axis: int) -> Value:
    return ops.concat(parts, axis)


def _split(x: Value, lengths: Sequence[Size], axis: int, count: int) -> list[Value]:
    if not lengths:
        size = x.shape[axis_of(axis, x.rank)]
        each = sizes.ceil_divide(size, count)
        even = x.graph.guards.equal(each * count, size)
        lengths = [each] * (count - 1) + [each if even else size - each * (count - 1)]
    if len(lengths) != count:
        raise InputError(f"{len(lengths)} lengths do not fit {count} outputs")
    return ops.split(x, lengths, axis)


@operator("Split", since=2)
def split_by_attribute(
    x: Value, *, context: Context, axis: int = 0, split: tuple[int, ...] = ()
) -> list[Value]:
    return _split(x, split, axis, context.outputs)


@operator("Split", since=13)
def split(
    x: Value, lengths: Value | None = None, *, context: Context, axis: int = 0, num_outputs: int = 0
) -> list[Value]:
    if num_outputs > limits.MOST_UNROLLED:
        raise ModelError(f"its num_outputs is {num_outputs:,}, but it has {context.outputs}")
    listed = () if lengths is None else host.sizes_of(lengths)
    return _split(x, listed, axis, num_outputs or context.outputs)


def _slice(
    x: Value,
    starts: Sequence[Size],
    ends: Sequence[Size],
    axes: Sequence[int],
    steps: Sequence[int],
) -> Value:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise InputError("starts, ends, axes and steps differ in length")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Backwards from before the first element, ONNX starts at that one. Python takes nothing.
        if step < 0 and not x.graph.guards.at_most(-x.shape[axis_of(axis, x.rank)], start):
            start = 0
        x = views.slice_axis(x, axis, start, end, step)
    return x


@operator("Slice")
def slice_by_attributes(
    x: Value, *, starts: tuple[int, ...], ends: tuple[int, ...], axes: tuple[int, ...] = ()
) -> Value:
    return _slice(x, starts, ends, axes, ())


@operator("Slice", since=10)
def slice_(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    fixed = [() if each is None else host.ints_of(each) for each in (axes, steps)]
    return _slice(x, host.sizes_of(starts), host.sizes_of(ends), *fixed)


def _pad(
    x: Value, pads: Sequence[Size], axes: Sequence[int], mode: str, fill: Value | float
) -> Value:
    if len(pads) != 2 * len(axes):
        raise InputError(f"pads {list(pads)} do not fit {len(axes)} axes")
    widths: list[tuple[Size, Size]] = [(0, 0)] * x.rank
    for i, axis in enumerate(axes):
        widths[axis_of(axis, x.rank)] = pads[i], pads[i + len(axes)]
    return ops.pad(x, widths, fill, mode=mode)


@operator("Pad", since=2)
def pad_by_attributes(
    x: Value, *, pads: tuple[int, ...], mode: str = "constant", value: float = 0.0
) -> Value:
    return _pad(x, pads, range(x.rank), mode, value)


@operator("Pad", since=11)
def pad(
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    fill: Value | float = 0
    if value is not None and value.size != 0:
        number = host.constant_of(value)
        fill = value if number is None else number
    listed = range(x.rank) if axes is None else host.ints_of(axes)
    return _pad(x, host.sizes_of(pads), listed, mode, fill)


@operator("CenterCropPad")
def center_crop_pad(x: Value, shape: Value, *, axes: tuple[int, ...] = ()) -> Value:
    listed, wanted = axes or range(x.rank), host.sizes_of(shape)
    if len(wanted) != len(listed):
        raise InputError(f"the shape {list(wanted)} does not fit {len(listed)} axes")
    growth = [size - x.shape[axis_of(a, x.rank)] for a, size in zip(listed, wanted, strict=True)]
    before = [sizes.maximum(n, 0) // 2 - sizes.maximum(-n, 0) // 2 for n in growth]
    after = [n - part for n, part in zip(growth, before, strict=True)]
    return _pad(x, before + after, listed, "constant", 0)


@operator("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonal = diagonal_numbers(x)
    if k is not None:
        diagonal = ops.cast(diagonal, k.dtype) - ops.reshape(k, ())
    return ops.where(diagonal >= 0 if upper else diagonal <= 0, x, 0)


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return ops.depth_to_space(x, blocksize, order=mode)


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return ops.space_to_depth(x, blocksize, order=mode)
