"""`linear` as one launch each way, with autocast's casts in it.

PyTorch spells it as views, casts and products, up to twenty calls for a layer's training step, and
a transformer makes most of its calls there. Whatever needs to see those still gets them.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from anygpu import ops
from anygpu.ir.graph import Value
from anygpu.runtime.memory.tensor import dense_strides
from anygpu.torch.dtypes import USUAL_FLOATS, ours
from anygpu.torch.eager import autocast, library
from anygpu.torch.eager.kernel import EagerKernel
from anygpu.torch.lowerings import matrix
from anygpu.torch.lowerings.operands import wide
from anygpu.torch.lowerings.registry import LOWERINGS, lowering
from anygpu.torch.runtime import context, views

LINEAR = torch.ops.aten.linear.default

Type: TypeAlias = torch.dtype | None  # of a gradient, unless nobody needs it


def _spelled_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, *keeps: bool
) -> Any:
    x, weight = x.to(dtype), weight.to(dtype)
    y = x @ weight.T if bias is None else torch.addmm(bias.to(dtype), x, weight.T)
    return y, x if keeps[0] else None, weight if keeps[1] else None


def _spelled_backward(grad: Tensor, x: Any, weight: Any, *types: Type) -> Any:
    of_x, of_weight, of_bias = types
    return (
        of_x and (grad @ weight).to(of_x),
        of_weight and (grad.T @ x).to(of_weight),
        of_bias and grad.sum(0).to(of_bias),
    )


# Both are on matrices. The first can also give its operands as it has cast them.
_FORWARD = library.define(
    "linear(Tensor x, Tensor weight, Tensor? bias, ScalarType dtype, bool keeps_x,"
    " bool keeps_weight) -> (Tensor, Tensor?, Tensor?)",
    _spelled_forward,
    _spelled_forward,
)
_BACKWARD = library.define(
    "linear_backward(Tensor grad, Tensor? x, Tensor? weight, ScalarType? of_x,"
    " ScalarType? of_weight, ScalarType? of_bias) -> (Tensor?, Tensor?, Tensor?)",
    _spelled_backward,
    _spelled_backward,
)


@lowering(_FORWARD)
def _forward(x: Value, weight: Value, bias: Value | None, dtype: torch.dtype, *keeps: bool) -> Any:
    x, weight = (ops.cast(each, ours(dtype)) for each in (x, weight))
    operands = x, ops.transpose(weight)
    if bias is None:
        y = matrix.product(*operands)
    else:
        y = matrix.add_product(ops.cast(bias, x.dtype), *operands)
    return y, x if keeps[0] else None, weight if keeps[1] else None


@lowering(_BACKWARD)
def _backward(grad: Value, x: Any, weight: Any, *types: Type) -> Any:
    of_x, of_weight, of_bias = types
    return (
        of_x and grad @ weight,
        of_weight and ops.transpose(grad) @ x,
        of_bias and ops.reduce_sum(wide(grad), 0),
    )


_forward_kernel, _backward_kernel = (EagerKernel(x, LOWERINGS[x]) for x in (_FORWARD, _BACKWARD))


def _as_rows(x: Any) -> Any:
    """As a matrix, unknown to autograd. Programs then serve any split into batch and length."""
    if x is None or x.dim() == 2:
        return x
    *rows, width = x.size()
    if not x.is_contiguous():
        return x.reshape(-1, width)
    return views.reinterpret(x, (math.prod(rows), width), (width, 1), 0)


def _from_rows(x: Tensor, like: Sequence[int]) -> Tensor:
    """A new matrix, with the leading axes of the shape `like`."""
    shape = (*like[:-1], x.size(1))
    return x if len(shape) == 2 else views.reinterpret(x, shape, dense_strides(shape), 0)


def _is_needed(node: Any) -> bool:
    """`needs_input_grad` is also true of the weights when only an input's gradient is asked for."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it refuses to say so of a leaf whose gradient is asked for
        return True


class _Linear(torch.autograd.Function):
    """The casts that it saves are results too, so that a second derivative can pass them."""

    @staticmethod
    def forward(saved: Any, x: Tensor, weight: Tensor, bias: Any, dtype: torch.dtype) -> Any:
        needs_weight, needs_x, *_ = saved.needs_input_grad
        keeps = needs_x and x.dtype != dtype, needs_weight and weight.dtype != dtype
        y, cast_x, cast_weight = _forward_kernel(_as_rows(x), weight, bias, dtype, *keeps)
        saved.save_for_backward(
            x if needs_x and not keeps[0] else cast_x,
            weight if needs_weight and not keeps[1] else cast_weight,
        )
        saved.shapes = x.size(), weight.size()
        saved.types = x.dtype, weight.dtype, None if bias is None else bias.dtype
        saved.set_materialize_grads(False)
        return _from_rows(y, x.size()), cast_x, cast_weight

    @staticmethod
    def backward(saved: Any, grad: Tensor | None, *of_casts: Tensor | None) -> Any:
        (x, weight), found, types = saved.saved_tensors, [None] * 4, [None] * 3
        for i, (node, _) in enumerate(saved.next_functions):
            types[i] = saved.types[i] if _is_needed(node) else None
        if grad is not None and any(types):
            found[:3] = _gradients(grad, x, weight, types, saved.shapes[0])
        for i, more in enumerate(of_casts):
            if more is not None and types[i]:
                more = more.to(types[i]).reshape(saved.shapes[i])
                found[i] = more if found[i] is None else found[i] + more
        return tuple(found)


# Function's own first looks for transforms, which ordinary tensors are free of.
_apply: Any = super(torch.autograd.Function, _Linear).apply


def _gradients(grad: Tensor, x: Any, weight: Any, types: Sequence[Type], shape: torch.Size) -> Any:
    if torch.is_grad_enabled() or not library.are_ordinary(grad, x, weight):
        rows: Any = (
            each if each is None else each.reshape(-1, each.size(-1)) for each in (grad, x)
        )
        of_x, *others = _spelled_backward(*rows, weight, *types)
        return of_x if of_x is None else of_x.reshape(shape), *others
    of_x, *others = _backward_kernel(_as_rows(grad), _as_rows(x), weight, *types)
    return of_x if of_x is None else _from_rows(of_x, shape), *others


def _is_usual(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the operands are valid, but for their types, and as nearly all models have them."""
    if not library.are_ordinary(x, weight, bias) or library.may_have_tangents():
        return False
    given, sides = x.size(), weight.size()
    return (
        len(given) >= len(sides) == 2
        and given[-1] == sides[1]
        and (bias is None or (bias.shape == sides[:1] and bias.dtype in USUAL_FLOATS))
        and x.dtype in USUAL_FLOATS
        and weight.dtype in USUAL_FLOATS
        and 0 not in given + sides
        and context.current().queue is not None
    )


def _fused(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Any:
    if torch.is_grad_enabled() and torch._C._any_requires_grad(x, weight, bias):
        return _apply(x if x.dim() == 2 else x.contiguous(), weight, bias, dtype)[0]
    return _from_rows(_forward_kernel(_as_rows(x), weight, bias, dtype, False, False)[0], x.size())


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    dtype = x.dtype
    if (
        dtype == weight.dtype
        and (bias is None or dtype == bias.dtype)
        and _is_usual(x, weight, bias)
    ):
        return _fused(x, weight, bias, dtype)
    return library.as_pytorch_spells(LINEAR, x, weight, bias)


def under_autocast(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if _is_usual(x, weight, bias):
        return _fused(x, weight, bias, torch.get_autocast_dtype(context.NAME))
    return autocast.in_16_bits(LINEAR, x, weight, bias)
