"""The rarer activations: gated, shrinking, and with learnt or random slopes."""

from anygpu import ops
from anygpu.errors import UnsupportedError
from anygpu.ir.graph import Value
from anygpu.torch.lowerings.operands import filled, floating, wide
from anygpu.torch.lowerings.promotion import pointwise
from anygpu.torch.lowerings.random import unit
from anygpu.torch.lowerings.registry import aten, lowering
from anygpu.torch.tracing.trace import trace_of


@pointwise(aten.hardshrink, types=floating, operands=1)
def hardshrink(x: Value, limit: float = 0.5) -> Value:
    return shrink_backward(x, x, limit)


@pointwise(aten.softshrink, types=floating, operands=1)
def softshrink(x: Value, limit: float = 0.5) -> Value:
    return x - ops.clip(x, -limit, limit)


@pointwise(aten.hardshrink_backward, aten.softshrink_backward, types=floating, operands=2)
def shrink_backward(grad: Value, x: Value, limit: float) -> Value:
    return ops.where(ops.absolute(x) <= limit, 0, grad)


@pointwise(aten.mish, types=floating)
def mish(x: Value) -> Value:
    return x * ops.tanh(ops.softplus(x))


@pointwise(aten.mish_backward.default, types=floating)
def mish_backward(grad: Value, x: Value) -> Value:
    gate = ops.tanh(ops.softplus(x))
    return grad * (gate + x * ops.sigmoid(x) * (1 - gate * gate))


def _halves(x: Value, dim: int) -> list[Value]:
    return ops.split(wide(x), [x.shape[dim] // 2] * 2, dim)


@lowering(aten.glu)
def glu(x: Value, dim: int = -1) -> Value:
    signal, gate = _halves(x, dim)
    return signal * ops.sigmoid(gate)


@lowering(aten.glu_backward)
def glu_backward(grad: Value, x: Value, dim: int) -> Value:
    signal, gate = _halves(x, dim)
    share = ops.sigmoid(gate)
    return ops.concat([wide(grad) * share, wide(grad) * share * (1 - share) * signal], dim)


@pointwise(aten._prelu_kernel, types=floating)
def prelu(x: Value, slope: Value) -> Value:
    return ops.where(x > 0, x, x * slope)


@pointwise(aten._prelu_kernel_backward, types=floating)
def prelu_backward(grad: Value, x: Value, slope: Value) -> tuple[Value, Value]:
    """Autograd sums the gradient of the slope."""
    of_x = ops.where(x > 0, grad, grad * slope)
    return of_x, ops.broadcast_to(ops.where(x > 0, 0, grad * x), of_x.shape)


@lowering(aten.rrelu_with_noise_functional.default)
def rrelu(
    x: Value, noise: Value, low: float = 1 / 8, high: float = 1 / 3, training: bool = False
) -> tuple[Value, Value]:
    """In training, the new `noise` is the factor that each element got."""
    if low > high:
        raise UnsupportedError(f"the range from {low} to {high} is empty")
    if not training:
        return ops.leaky_relu(wide(x), (low + high) / 2), noise
    noise = ops.where(x <= 0, ops.cast(unit(x) * (high - low) + low, x.dtype), filled(x, 1))
    return x * noise, noise


@lowering(aten.rrelu_with_noise.default)
def rrelu_storing_noise(x: Value, noise: Value, *settings: float) -> Value:
    y, drawn = rrelu(x, noise, *settings)  # type: ignore[arg-type]
    if drawn is not noise:
        trace_of(x).overwrite(noise, drawn)
    return y


@lowering(aten.rrelu_with_noise_.default)
def rrelu_in_place(x: Value, noise: Value, *settings: float) -> Value:
    return trace_of(x).overwrite(x, rrelu_storing_noise(x, noise, *settings))
