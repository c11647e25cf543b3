"""The experimental operators that ONNX dropped in opset 10. Models made for WinML have them."""

from anygpu import ops
from anygpu.errors import ModelError
from anygpu.ir.graph import Value
from anygpu.onnx.operators import shapes
from anygpu.onnx.registry import operator
from anygpu.ops.norms import per_channel


@operator("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return ops.affine(x, alpha, beta)


@operator("Scale")
def scale(x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@operator("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return ops.scaled_tanh(x, alpha, beta)


@operator("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return ops.scaled_softplus(x, alpha, beta)


@operator("ImageScaler")
def image_scaler(x: Value, *, bias: tuple[float, ...] = (), scale: float = 1.0) -> Value:
    if not bias:
        return x * scale
    return ops.affine(x, scale, per_channel(x.graph.constant(bias, x.dtype), x))


@operator("Crop")
def crop(x: Value, *, border: tuple[int, ...], scale: tuple[int, ...] = ()) -> Value:
    """`border` is left, top, right and bottom. `scale` is the height and width that remain."""
    if x.rank != 4 or len(border) != 4 or len(scale) not in (0, 2):
        raise ModelError(f"cannot crop {list(x.shape)} by {list(border)} to {list(scale)}")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return ops.narrow(ops.narrow(x, 2, top, height), 3, left, width)


@operator("DynamicSlice")
def dynamic_slice(x: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    return shapes.slice_(x, starts, ends, axes)
