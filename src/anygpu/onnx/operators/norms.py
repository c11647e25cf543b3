"""Normalisations. Statistics are always kept in float32 at least, whatever `stash_type` allows."""

from anygpu import ops
from anygpu.ir.graph import Value
from anygpu.onnx import host
from anygpu.onnx.registry import Context, choose, operator
from anygpu.ops import views
from anygpu.ops._checks import axis_of
from anygpu.ops.norms import moments


@operator("BatchNormalization", since=7)
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    context: Context,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Value]:
    rows = x if spatial and x.rank > 1 else views.flatten(x, 1)
    gain, shift, *given = (ops.reshape(v, [v.size]) for v in (scale, bias, mean, variance))
    if not (training_mode or (context.opset < 14 and context.outputs > 1)):
        return [ops.reshape(ops.batch_norm(rows, gain, shift, *given, epsilon=epsilon), x.shape)]
    y, *current = ops.batch_norm_training(rows, gain, shift, epsilon=epsilon)
    running = [
        old * momentum + ops.cast(ops.reshape(new, old.shape), old.dtype) * (1 - momentum)
        for old, new in zip((mean, variance), current, strict=True)
    ]
    return [ops.reshape(y, x.shape), *running]


@operator("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    channels = x.graph.guards.fix(x.shape[axis_of(1, x.rank)])
    return ops.group_norm(x, channels, scale, bias, epsilon=epsilon)


@operator("GroupNormalization")
def group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    context: Context,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    if context.opset < 21:  # one entry a group
        scale, bias = (views.repeat(v, x.shape[1] // v.size, 0) for v in (scale, bias))
    return ops.group_norm(x, num_groups, scale, bias, epsilon=epsilon)


@operator("LayerNormalization")
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    context: Context,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    axes = range(axis_of(axis, x.rank), x.rank)
    y = ops.layer_norm(x, scale, bias, axes=axes, epsilon=epsilon)
    if context.outputs == 1:
        return [y]
    (mean, variance), stash = moments(x, axes), host.dtype_of(stash_type)
    return [y, ops.cast(mean, stash), ops.cast(1 / ops.sqrt(variance + epsilon), stash)]


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    y = ops.rms_norm(x, axes=range(axis_of(axis, x.rank), x.rank), epsilon=epsilon)
    return ops.cast(y, scale.dtype) * scale


@operator("MeanVarianceNormalization")
def mean_variance_norm(
    x: Value, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    mean, variance = moments(x, axes or None)
    return ops.cast((ops.cast(x, mean.dtype) - mean) / (ops.sqrt(variance) + epsilon), x.dtype)


@operator("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    return ops.lp_normalize(x, axis, p=choose("p", p, {1: 1, 2: 2}))


@operator("LRN")
def local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    return ops.local_response_norm(x, size, alpha=alpha, beta=beta, bias=bias)
