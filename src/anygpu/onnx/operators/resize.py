"""Resize and Upsample."""

from collections.abc import Sequence
from typing import TypeVar

from anygpu import ops
from anygpu.errors import InputError
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.onnx import host
from anygpu.onnx.registry import choose, operator
from anygpu.ops._checks import axis_of
from anygpu.ops.resize import Ratio

T = TypeVar("T")


def _floats(value: Value) -> list[float]:
    return [float(item) for item in host.array_of(value).flat]


def _is_given(value: Value) -> bool:
    """Before opset 13, an empty tensor stands for an absent input."""
    return not value.graph.guards.equal(value.size, 0)


def _on_axes(x: Value, axes: Sequence[int], items: Sequence[T], rest: Sequence[T]) -> list[T]:
    if len(items) != len(axes):
        raise InputError(f"{list(items)} does not fit the axes {list(axes)} of {list(x.shape)}")
    placed = {axis_of(axis, x.rank): item for axis, item in zip(axes, items, strict=True)}
    return [placed.get(axis, default) for axis, default in enumerate(rest)]


def _common_scale(x: Value, axes: Sequence[int], shape: Sequence[Size], largest: bool) -> Ratio:
    (p, q), *others = [(shape[axis], x.shape[axis]) for axis in axes]
    for a, b in others:
        if x.graph.guards.at_most(p * b, a * q) == largest:
            p, q = a, b
    return p, q


@operator("Upsample", since=7)
def upsample_by_attribute(x: Value, *, scales: Sequence[float], mode: str = "nearest") -> Value:
    mode = "linear" if mode == "bilinear" else mode
    scales = _on_axes(x, range(x.rank), scales, [1.0] * x.rank)
    # ONNX leaves the rounding open here. ONNX Runtime rounds up on an axis that shrinks.
    for rounding, pick in (("floor", max), ("ceil", min)):
        part = [pick(scale, 1) for scale in scales]
        x = ops.resize(x, scales=part, mode=mode, coordinates="asymmetric", rounding=rounding)
    return x


@operator("Upsample", since=9)
@operator("Resize", since=10)
def upsample(x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    return upsample_by_attribute(x, scales=_floats(scales), mode=mode)


@operator("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    axes = [axis_of(axis, x.rank) for axis in axes or range(x.rank)]
    shape: list[Size] | None = None
    factors: Sequence[float | Ratio] | None = None
    if sizes is not None and _is_given(sizes):
        shape = _on_axes(x, axes, host.sizes_of(sizes), x.shape)
        if keep_aspect_ratio_policy != "stretch":
            policies = {"not_larger": False, "not_smaller": True}
            largest = choose("keep_aspect_ratio_policy", keep_aspect_ratio_policy, policies)
            p, q = _common_scale(x, axes, shape, largest)
            shape = _on_axes(x, axes, [(2 * x.shape[a] * p + q) // (2 * q) for a in axes], shape)
            factors = [(p, q) if axis in axes else 1.0 for axis in range(x.rank)]
    elif scales is not None:
        factors = _on_axes(x, axes, _floats(scales), [1.0] * x.rank)

    region = None
    if (
        coordinate_transformation_mode == "tf_crop_and_resize"
        and roi is not None
        and _is_given(roi)
    ):
        ends = _floats(roi)
        pairs = list(zip(ends[: len(axes)], ends[len(axes) :], strict=False))
        region = _on_axes(x, axes, pairs, [(0.0, 1.0)] * x.rank)
    return ops.resize(
        x,
        shape,
        scales=factors,
        mode=mode,
        coordinates=coordinate_transformation_mode,
        rounding=nearest_mode,
        antialias=bool(antialias),
        cubic_coefficient=cubic_coeff_a,
        exclude_outside=bool(exclude_outside),
        region=region,
        fill=extrapolation_value,
    )
