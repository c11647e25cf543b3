"""The fused optimisers and GradScaler's operators, each in terms of one on a single tensor."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from anygpu import ops
from anygpu.ir.graph import Value
from anygpu.ops.gradients import adam_corrections, adam_moments
from anygpu.torch.eager import library
from anygpu.torch.eager.foreach import ListKernel
from anygpu.torch.lowerings.operands import Operand, filled, wide
from anygpu.torch.lowerings.registry import aten, lowering
from anygpu.torch.schemas import Operator
from anygpu.torch.tracing.trace import trace_of

_SCALING = "Tensor? grad_scale, Tensor? found_inf"


def _listed(*tensors: Tensor | None) -> list[list[Tensor]]:
    return [[] if x is None else [x] for x in tensors]


def _adam_on_cpu(*args: Any, decoupled: bool, **settings: Any) -> None:
    fused = torch._fused_adamw_ if decoupled else torch._fused_adam_
    fused(*_listed(*args), amsgrad=args[4] is not None, **settings)


def _sgd_on_cpu(*args: Any, **settings: Any) -> None:
    torch._fused_sgd_(*_listed(*args), **settings)


def _unscale_on_cpu(grad: Tensor, found_inf: Tensor, factor: Tensor) -> None:
    torch._amp_foreach_non_finite_check_and_unscale_([grad], found_inf, factor)


def _nothing(*_: Any, **__: Any) -> None:
    """They only write to their arguments."""


_ADAM = library.define(
    "adam_(Tensor(a!) x, Tensor(b!) grad, Tensor(c!) mean, Tensor(d!) squares, Tensor(e!)? peak, "
    "Tensor step, *, Any lr, float beta1, float beta2, float weight_decay, float eps, "
    f"bool maximize, bool decoupled, {_SCALING}) -> ()",
    _nothing,
    _adam_on_cpu,
)
_SGD = library.define(
    "sgd_(Tensor(a!) x, Tensor(b!) grad, Tensor(c!)? velocity, *, float weight_decay, "
    "float momentum, Any lr, float dampening, bool nesterov, bool maximize, "
    f"bool is_first_step, {_SCALING}) -> ()",
    _nothing,
    _sgd_on_cpu,
)
_UNSCALE = library.define(
    "unscale_(Tensor(a!) grad, Tensor(b!) found_inf, Tensor factor) -> ()",
    _nothing,
    _unscale_on_cpu,
)


class _ScaledUpdate:
    """An update that GradScaler may have scaled, and that it calls off after an overflow."""

    def __init__(
        self, grad: Value, maximize: bool, grad_scale: Value | None, found_inf: Value | None
    ) -> None:
        self._skipped = None if found_inf is None else ops.reshape(found_inf, ()) > 0
        self.grad = wide(grad)
        if grad_scale is not None:
            self.grad = self.store(grad, self.grad / self.number(grad_scale))
        self.grad = -self.grad if maximize else self.grad

    def number(self, x: Operand) -> Value:
        return filled(self.grad, ops.reshape(x, ()) if isinstance(x, Value) else x, ())

    def store(self, x: Value, new: Value) -> Value:
        kept = new if self._skipped is None else ops.where(self._skipped, wide(x), new)
        trace_of(x).overwrite(x, kept)
        return kept


@lowering(_ADAM, varying=["lr", "weight_decay"])
def _adam(
    x: Value,
    grad: Value,
    mean: Value,
    squares: Value,
    peak: Value | None,
    count: Operand,
    *,
    lr: Operand,
    beta1: float,
    beta2: float,
    weight_decay: Operand,
    eps: float,
    decoupled: bool,
    **scaling: Any,
) -> None:
    step = _ScaledUpdate(grad, **scaling)
    rate, decay, time, new = *map(step.number, (lr, weight_decay, count)), wide(x)
    grad, new = (
        (step.grad, new * (1 - rate * decay)) if decoupled else (step.grad + decay * new, new)
    )
    moments = adam_moments(grad, wide(mean), wide(squares), beta1, beta2)
    mean, squares = map(step.store, (mean, squares), moments)
    if peak is not None:
        squares = step.store(peak, ops.maximum(wide(peak), squares))
    first, second = adam_corrections(time, beta1, beta2)
    step.store(x, new - rate / first * mean / (ops.sqrt(squares) / ops.sqrt(second) + eps))


@lowering(_SGD, varying=["lr", "weight_decay", "momentum"])
def _sgd(
    x: Value,
    grad: Value,
    velocity: Value | None,
    *,
    weight_decay: Operand,
    momentum: Operand,
    lr: Operand,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
    **scaling: Any,
) -> None:
    step = _ScaledUpdate(grad, **scaling)
    grad = step.grad + step.number(weight_decay) * wide(x)
    if velocity is not None:
        carried = wide(velocity) * step.number(momentum) + grad * (1 - dampening)
        velocity = step.store(velocity, grad if is_first_step else carried)
        grad = grad + step.number(momentum) * velocity if nesterov else velocity
    step.store(x, wide(x) - step.number(lr) * grad)


@lowering(_UNSCALE)
def _unscale(grad: Value, found_inf: Value, factor: Value) -> None:
    is_finite = ops.reduce_min(ops.absolute(wide(grad)) < math.inf)
    trace = trace_of(grad)
    trace.overwrite(found_inf, ops.where(is_finite, trace.latest(found_inf), 1))
    trace.overwrite(grad, wide(grad) * filled(wide(grad), ops.reshape(factor, ()), ()))


@lowering(aten._amp_update_scale_.default)
def _update_scale(
    scale: Value, streak: Value, found_inf: Value, growth: float, backoff: float, interval: int
) -> Value:
    failed, count = ops.reshape(found_inf, ()) > 0, ops.reshape(streak, ()) + 1
    grown = ops.where((count >= interval) & (scale * growth < math.inf), scale * growth, scale)
    trace_of(scale).overwrite(streak, ops.where(failed | (count >= interval), 0, count))
    return trace_of(scale).overwrite(scale, ops.where(failed, scale * backoff, grown))


def _steps(
    lists: tuple[Any, ...], given: Mapping[str, Any], **more: Any
) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """A list of state that the settings make needless is empty."""
    settings = {"grad_scale": None, "found_inf": None, **given, **more}
    if not settings.pop("amsgrad", True):
        lists = (*lists[:4], [], *lists[5:])
    for tensors in zip(*(x or [None] * len(lists[0]) for x in lists), strict=True):
        yield tensors, settings


def _gradients(args: tuple[Any, ...], _: object) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
    return [((grad, *args[1:]), {}) for grad in args[0]]


def kernels(known: Mapping[Operator, Any]) -> dict[Operator, Callable[..., Any]]:
    steps = {
        aten._fused_adam_: ListKernel(known[_ADAM], functools.partial(_steps, decoupled=False)),
        aten._fused_adamw_: ListKernel(known[_ADAM], functools.partial(_steps, decoupled=True)),
        aten._fused_sgd_: ListKernel(known[_SGD], _steps),
    }
    found = {op: x for packet, x in steps.items() for op in (packet.default, packet.tensor_lr)}
    unscale = aten._amp_foreach_non_finite_check_and_unscale_.default
    return {**found, unscale: ListKernel(known[_UNSCALE], _gradients)}
