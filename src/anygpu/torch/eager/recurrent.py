"""LSTM, GRU and RNN as one operator for each layer and direction. PyTorch has several a step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anygpu import ops
from anygpu.ir.graph import Value
from anygpu.ops import recurrence
from anygpu.ops.recurrence import Activation
from anygpu.ops.recurrence_gradients import through_time
from anygpu.torch.dtypes import USUAL_FLOATS
from anygpu.torch.eager import autocast, library
from anygpu.torch.lowerings.operands import wide
from anygpu.torch.lowerings.registry import aten, lowering
from anygpu.torch.runtime import context
from anygpu.torch.schemas import Operator

_MOST_STEPS = 512  # of one operator, whose plan may have a launch for each
_MOST_PRODUCTS = 1 << 28  # in a step. With more, a matrix multiplication is worth its call.

# Each cell's name in `ops`, its activations, and which of PyTorch's gates comes in each place.
_CELLS = {
    "lstm": ("lstm", ("sigmoid", "tanh", "tanh"), (0, 3, 1, 2)),
    "gru": ("gru_reset_after", ("sigmoid", "tanh"), (1, 0, 2)),
    "tanh": ("rnn", ("tanh",), (0,)),
    "relu": ("rnn", ("relu",), (0,)),
}
_PACKETS = {"lstm": aten.lstm, "gru": aten.gru, "tanh": aten.rnn_tanh, "relu": aten.rnn_relu}
_LAYER = "Tensor x, Tensor initial, Tensor w, Tensor r, Tensor b, Tensor rb"


def _step_by_step(cell: str, x: Tensor, state: Tensor, *weights: Tensor) -> Tensor:
    states, step = [], getattr(torch, f"{_PACKETS[cell].__name__}_cell")
    for row in x:
        if cell == "lstm":
            states.append(state := torch.cat(step(row, state.chunk(2, 1), *weights), 1))
        else:
            states.append(state := step(row, state, *weights))
    return torch.stack(states)


# The result has the state after each step. That of an LSTM is h and c side by side.
_FORWARD = library.define(
    f"recurrent(str cell, {_LAYER}) -> Tensor",
    lambda _, x, initial, *weights: x.new_empty(x.size(0), *initial.shape),
    _step_by_step,
)
_BACKWARD = library.define(
    f"recurrent_backward(str cell, Tensor grad, Tensor states, {_LAYER})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    lambda _, grad, states, *layer: tuple(x.new_empty(x.shape) for x in layer),
)


@lowering(_FORWARD)
def _forward(cell: str, x: Value, initial: Value, w: Value, r: Value, b: Value, rb: Value) -> Value:
    name, functions, order = _CELLS[cell]
    hidden = x.graph.guards.fix(r.shape[1])

    def in_order(gates: Value) -> Value:
        return ops.concat([gates[i * hidden : (i + 1) * hidden] for i in order], 0)

    extra = ops.full(x.graph, (3, hidden), 0, x.dtype)
    if cell == "gru":  # the new gate's recurrent bias is reset too
        extra = ops.reshape(rb, extra.shape)
        rb = ops.pad(rb[: 2 * hidden], [(0, hidden)])
    inputs = x @ ops.transpose(in_order(w)) + in_order(b + rb)
    activations = [*map(Activation, functions)]
    return recurrence.all_states(name, activations, inputs, in_order(r), initial, extra)


@lowering(_BACKWARD)
def _backward(cell: str, grad: Value, states: Value, *layer: Value) -> tuple[Value, ...]:
    x, initial, w, r, b, rb = layer
    earlier = ops.concat([initial[None], states[:-1]], 0)
    h = earlier[..., : r.shape[1]]
    products = x @ ops.transpose(w) + b, h @ ops.transpose(r) + rb
    *of_products, of_initial = through_time(cell, grad, states, earlier, *products, r)

    def rows(y: Value) -> Value:
        return ops.reshape(y, (y.shape[0] * y.shape[1], y.shape[2]))

    narrow = [ops.cast(y, x.dtype) for y in of_products]
    of_weights = [ops.transpose(rows(a)) @ rows(y) for a, y in zip(narrow, (x, h), strict=True)]
    of_biases = [ops.reduce_sum(wide(y), (0, 1)) for y in of_products]
    return narrow[0] @ w, of_initial, *of_weights, *of_biases


def _as_own_input(x: Tensor) -> Tensor:
    """A gradient stops at this, even if another input has been computed from `x`."""
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(saved: Any, cell: str, *layer: Tensor) -> Any:
        saved.cell = cell
        saved.save_for_backward(states := _FORWARD(cell, *layer), *layer)
        return states

    @staticmethod
    def backward(saved: Any, grad: Tensor) -> Any:
        states, *layer = saved.saved_tensors
        if not torch.is_grad_enabled() and library.are_ordinary(grad, states, *layer):
            return None, *_BACKWARD(saved.cell, grad, states, *layer)
        is_recorded = torch.is_grad_enabled()  # for a second derivative
        with torch.enable_grad():
            layer = [_as_own_input(x) for x in layer]
            states = _step_by_step(saved.cell, *layer)
        return None, *torch.autograd.grad(states, layer, grad, create_graph=is_recorded)


def _states(cell: str, x: Tensor, state: Tensor, weights: Sequence[Tensor]) -> Tensor:
    parts: list[Tensor] = []
    apply: Any = _Layer.apply
    for part in x.split(_MOST_STEPS) if len(x) > _MOST_STEPS else [x]:
        parts.append(apply(cell, part, parts[-1][-1] if parts else state, *weights))
    return torch.cat(parts) if len(parts) > 1 else parts[0]


class _Whole:
    """Sequences of one length, as (time, batch, features)."""

    def run(self, states_of: Callable[[Tensor], Tensor], x: Tensor, is_reversed: bool) -> Any:
        """The states in the order of `x`, and each sequence's last."""
        states = states_of(x.flip(0) if is_reversed else x)
        return states.flip(0) if is_reversed else states, states[-1]


class _Packed:
    """Sequences as rows of one matrix. They are padded, and what follows their ends is dropped."""

    def __init__(self, counts: Tensor, device: torch.device) -> None:
        time = torch.arange(len(counts), device="cpu")[:, None]
        sequence = torch.arange(int(counts[0]), device="cpu")
        is_inside, starts = sequence < counts[:, None], counts.cumsum(0) - counts
        last = is_inside.sum(0) - 1
        times = time.minimum(last), (last - time).clamp(min=0)
        self._rows = [(starts[x] + sequence).to(device) for x in times]
        self._places = [(x * len(sequence) + sequence)[is_inside].to(device) for x in times]
        self._ends = (last * len(sequence) + sequence).to(device)

    def run(self, states_of: Callable[[Tensor], Tensor], x: Tensor, is_reversed: bool) -> Any:
        states = states_of(x[self._rows[is_reversed]]).flatten(0, 1)
        return states[self._places[is_reversed]], states[self._ends]


def _network(
    cell: str, sequences: Any, x: Tensor, initials: list[Tensor], weights: list[Tensor], *rest: Any
) -> list[Tensor]:
    has_biases, layers, dropout, is_training, is_bidirectional = rest
    hidden, each, ends = initials[0].size(2), 2 + 2 * has_biases, list[Tensor]()
    starts = torch.cat(initials, 2).unbind() if len(initials) > 1 else initials[0].unbind()
    zeros = [] if has_biases else [x.new_zeros(len(weights[0]))] * 2
    for layer in range(layers):
        x, outputs = functional.dropout(x, dropout, is_training and layer > 0), []
        for is_reversed in (False, True)[: 1 + is_bidirectional]:
            own = [*weights[len(ends) * each :][:each], *zeros]
            states_of = functools.partial(_states, cell, state=starts[len(ends)], weights=own)
            states, last = sequences.run(states_of, x, is_reversed)
            outputs.append(states[..., :hidden])
            ends.append(last)
        x = torch.cat(outputs, -1)
    parts = torch.stack(ends).split(hidden, 2)
    return [x, *(y.clone(memory_format=torch.contiguous_format) for y in parts)]


def _is_usual(
    cell: str, x: Tensor, batch: int, initials: list[Tensor], weights: list[Tensor], *rest: Any
) -> bool:
    """Whether all is valid, and an LSTM has no projections."""
    has_biases, layers, _, _, is_bidirectional = rest
    count, hidden = layers * (1 + is_bidirectional), initials[0].size(-1)
    depth = hidden * len(_CELLS[cell][2])
    widths = [x.size(-1), *[hidden * (1 + is_bidirectional)] * (layers - 1)]
    shapes = [[(depth, n), (depth, hidden), *[(depth,)] * 2 * has_biases] for n in widths]
    return (
        library.are_ordinary(x, *initials, *weights)
        and not library.may_have_tangents()
        and [y.shape for y in initials] == [(count, batch, hidden)] * (1 + (cell == "lstm"))
        and [y.shape for y in weights] == [y for own in shapes for y in own * (count // layers)]
        and {y.dtype for y in (*initials, *weights)} == {x.dtype}
        and x.dtype in USUAL_FLOATS
        and x.numel() > 0 < batch * depth * hidden <= _MOST_PRODUCTS
    )


def _call(cell: str, op: Operator, /, *args: Any) -> Any:
    is_packed = op._overloadname == "data"
    x, initials, weights, *rest = args[:1] + args[1 + is_packed :]
    initials = initials if cell == "lstm" else [initials]
    is_turned = not is_packed and rest.pop()
    if torch.is_autocast_enabled(context.NAME):
        dtype = torch.get_autocast_dtype(context.NAME)
        x, initials, weights = autocast.cast([x, initials, weights], dtype)
    if is_packed:
        counts = args[1]
        # Past a sequence's end, nothing would keep ReLU's states finite.
        is_fit = cell != "relu" and counts.is_cpu and x.dim() == 2 and len(x) == counts.sum() > 0
        batch = int(counts[0]) if is_fit else 0
    else:
        batch = x.size(0 if is_turned else 1) if x.dim() == 3 else 0
    if not (batch and initials and _is_usual(cell, x, batch, initials, weights, *rest)):
        return library.as_pytorch_spells(op, *args)
    with torch._C._ExcludeDispatchKeyGuard(autocast.KEY):
        sequences = _Packed(counts, x.device) if is_packed else _Whole()
        x = x.transpose(0, 1) if is_turned else x
        x, *ends = _network(cell, sequences, x, initials, weights, *rest)
    return x.transpose(0, 1) if is_turned else x, *ends


def kernels() -> dict[Operator, Callable[..., Any]]:
    overloads = ((cell, op) for cell, x in _PACKETS.items() for op in (x.input, x.data))
    return {op: functools.partial(_call, cell, op) for cell, op in overloads}
