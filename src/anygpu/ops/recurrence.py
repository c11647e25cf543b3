"""Recurrent networks: RNN, GRU and LSTM, one direction at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from anygpu.errors import InputError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Graph, Kind, Op, Value
from anygpu.ir.interpret import interpret
from anygpu.ops import activations, creation, elementwise, views
from anygpu.ops._checks import common_type
from anygpu.ops.indexing import checked_length, reverse_sequence

GATES = {"rnn": 1, "gru": 3, "gru_reset_after": 3, "lstm": 4, "lstm_coupled": 4}

_FUNCTIONS: dict[str, Callable[[Value, float, float], Value]] = {
    "relu": lambda x, a, b: activations.relu(x),
    "tanh": lambda x, a, b: elementwise.tanh(x),
    "sigmoid": lambda x, a, b: activations.sigmoid(x),
    "affine": lambda x, a, b: a * x + b,
    "leakyrelu": lambda x, a, b: activations.leaky_relu(x, a),
    "thresholdedrelu": lambda x, a, b: elementwise.where(x > a, x, 0),
    "scaledtanh": lambda x, a, b: a * elementwise.tanh(b * x),
    "hardsigmoid": activations.hard_sigmoid,
    "elu": lambda x, a, b: activations.elu(x, a),
    "softsign": lambda x, a, b: x / (1 + elementwise.absolute(x)),
    "softplus": lambda x, a, b: activations.softplus(x),
}


@dataclass(frozen=True)
class Activation:
    """A gate's function. Calling it on a value spells it in pointwise primitives."""

    name: str
    alpha: float = 0
    beta: float = 0
    clip: float | None = None  # bounds its argument

    def __call__(self, x: Value) -> Value:
        if self.name not in _FUNCTIONS:
            raise InputError(f"unknown activation {self.name!r}")
        x = x if self.clip is None else elementwise.clip(x, -self.clip, self.clip)
        return _FUNCTIONS[self.name](x, self.alpha, self.beta)


def _on_arrays(activation: Activation, like: Array) -> Callable[[Array], Array]:
    x = Graph().input("x", like.shape, like.dtype)
    y = activation(x)
    return lambda array: interpret([y], {x: array}, {})[0]


def _recurrent(
    inputs: Array,
    weights: Array,
    initial: Array,
    extra: Array,
    lengths: Array,
    cell: str,
    functions: tuple[Activation, ...],
) -> Array:
    hidden = weights.shape[1]
    f, *others = (_on_arrays(function, initial[:, :hidden]) for function in functions)
    r = np.split(weights, GATES[cell])

    def step(x: Sequence[Array], state: Array) -> Array:
        h, c = state[:, :hidden], state[:, hidden:]
        if cell == "rnn":
            return f(x[0] + h @ r[0].T)
        if cell.startswith("gru"):
            (g,) = others
            update, reset = f(x[0] + h @ r[0].T), f(x[1] + h @ r[1].T)
            if cell == "gru":
                new = g(x[2] + (reset * h) @ r[2].T + extra[2])
            else:
                new = g(x[2] + reset * (h @ r[2].T + extra[2]))
            return np.asarray((1 - update) * new + update * h)
        g, squash = others
        admit = f(x[0] + h @ r[0].T + extra[0] * c)
        forget = f(x[2] + h @ r[2].T + extra[2] * c) if cell == "lstm" else 1 - admit
        c = forget * c + admit * g(x[3] + h @ r[3].T)
        return np.concatenate([f(x[1] + h @ r[1].T + extra[1] * c) * squash(c), c], 1)

    states, state = np.empty((len(inputs), *initial.shape), initial.dtype), initial
    for time, x in enumerate(inputs):
        state = np.where(time < lengths[:, None], step(np.split(x, len(r), 1), state), state)
        states[time] = state
    return states


# Its inputs are the projected inputs[time, batch, gates * hidden], weights[gates * hidden, hidden],
# the initial state[batch, width], extra[3, hidden] and int32 lengths[batch]. The result is the
# state after each step, [time, batch, width]. A state is h, followed by c in an LSTM, and it stays
# as it is past its sequence's length. `hidden` is never symbolic.
RECURRENT = Op("recurrent", Kind.KERNEL, _recurrent)


def all_states(
    cell: str,
    functions: Sequence[Activation],
    inputs: Value,
    weights: Value,
    initial: Value,
    extra: Value,
    lengths: Value | None = None,
) -> Value:
    """`RECURRENT`, whose sequences are whole unless they have `lengths`."""
    graph, hidden = inputs.graph, inputs.graph.guards.fix(weights.shape[-1])
    dtype = common_type(cell, [inputs, weights, initial, extra], dtypes.FLOATS)
    steps, batch, _ = inputs.shape
    depth, width = GATES[cell] * hidden, hidden * (2 if cell.startswith("lstm") else 1)
    operands = [
        views.reshape(inputs, (steps, batch, depth)),
        views.reshape(weights, (depth, hidden)),
        views.reshape(initial, (batch, width)),
        views.reshape(extra, (3, hidden)),
        creation.full(graph, [batch], 0, dtypes.int32) + steps if lengths is None else lengths,
    ]
    shape = (steps, batch, width)
    return graph.add(RECURRENT, operands, dtype, shape, cell=cell, functions=tuple(functions))


def recurrent(
    cell: str,
    functions: Sequence[Activation],
    inputs: Value,
    weights: Value,
    initial: Value,
    extra: Value,
    lengths: Value | None = None,
    *,
    reverse: bool = False,
) -> tuple[Value, Value]:
    """The hidden state at each time, 0 past a sequence's length, and the whole final state.

    The gates are in ONNX's order: update, reset, new for a GRU; input, output, forget, new for an
    LSTM. `extra` holds an LSTM's peepholes, or in its last row a GRU's bias for the new gate's
    recurrent product.
    """
    graph, hidden = inputs.graph, inputs.graph.guards.fix(weights.shape[-1])
    steps, batch, _ = inputs.shape
    if lengths is not None:
        lengths = views.reshape(checked_length(lengths, steps), [batch])

    def ordered(x: Value) -> Value:
        if not reverse:
            return x
        return x[::-1] if lengths is None else reverse_sequence(x, lengths)

    states = all_states(cell, functions, ordered(inputs), weights, initial, extra, lengths)
    initial = views.reshape(initial, states.shape[1:])
    outputs = ordered(states[..., :hidden])
    if lengths is not None:
        outputs = elementwise.where(creation.positions(outputs, 0) < lengths[:, None], outputs, 0)
    return outputs, states[-1] if graph.guards.at_most(1, steps) else initial
