"""Convolution and its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from anygpu import ops
from anygpu.errors import UnsupportedError
from anygpu.ir.graph import Value
from anygpu.torch.lowerings.operands import per_axis, wide
from anygpu.torch.lowerings.registry import aten, lowering


def _format(x: Tensor, weights: Tensor) -> torch.memory_format:
    """Channels-last spreads, as it does on CUDA."""
    formats = {suggest_memory_format(x), suggest_memory_format(weights)}
    return next(iter(formats - {torch.contiguous_format}), torch.contiguous_format)


def _result(x: Tensor, weights: Tensor, *args: Any) -> Tensor:
    shape = aten.convolution(x, weights, *args).shape
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=_format(x, weights))


def _gradients(grad: Tensor, x: Tensor, weights: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """That of the weights lies as they do, which spares autograd a copy."""
    of_x = torch.empty_like(x, memory_format=_format(x, weights))
    return of_x, torch.empty_like(weights), grad.new_empty(grad.shape[1])


def _settings(
    x: Value, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int
) -> dict[str, Any]:
    given = {"stride": stride, "padding": padding, "dilation": dilation}
    fixed = {name: [x.graph.guards.fix(n) for n in sizes] for name, sizes in given.items()}
    if min(fixed["padding"]) < 0:
        raise UnsupportedError("its padding is negative")
    return {name: per_axis(sizes, x.rank - 2) for name, sizes in fixed.items()} | {"groups": groups}


@lowering(aten.convolution, results=_result)
def convolution(
    x: Value,
    weights: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    settings = _settings(x, stride, padding, dilation, groups)
    if not transposed:
        return ops.conv(x, weights, bias, **settings)
    extra = per_axis(output_padding, x.rank - 2)
    return ops.conv_transpose(x, weights, bias, output_padding=extra, **settings)


@lowering(aten.convolution_backward, results=_gradients)
def convolution_backward(
    grad: Value,
    x: Value,
    weights: Value,
    bias_shape: object,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Value | None, ...]:
    settings = _settings(x, stride, padding, dilation, groups)
    if transposed:  # which is the gradient of the convolution that takes `grad` to the size of `x`
        widths = zip(settings["padding"], settings["stride"], settings["dilation"], strict=True)
        settings["padding"] = [
            (
                before,
                (x.shape[i] - 1) * step + (weights.shape[i] - 1) * gap + 1 - before - grad.shape[i],
            )
            for i, (before, step, gap) in enumerate(widths, 2)
        ]
        of_x = ops.conv(grad, weights, **settings)
        of_weights = ops.conv_weights_grad(x, grad, weights, **settings)
    else:
        of_x = ops.conv_input_grad(grad, x, weights, **settings)
        of_weights = ops.conv_weights_grad(grad, x, weights, **settings)
    of_bias = ops.reduce_sum(wide(grad), [0, *range(2, grad.rank)])
    return tuple(
        x if asked else None for x, asked in zip((of_x, of_weights, of_bias), wanted, strict=True)
    )
