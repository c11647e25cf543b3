"""Whole RNN, GRU and LSTM layers, in either direction or both."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from anygpu.errors import InputError
from anygpu.ir.graph import Value
from anygpu.ops import creation, recurrence, views
from anygpu.ops._checks import one_of
from anygpu.ops.matrix import swap_last
from anygpu.ops.recurrence import Activation

Function: TypeAlias = str | tuple[str, *tuple[float, ...]]

_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_PARAMETER_COUNTS = {
    **dict.fromkeys(["relu", "tanh", "sigmoid", "softsign", "softplus"], 0),
    **dict.fromkeys(["leaky_relu", "thresholded_relu", "elu"], 1),
    **dict.fromkeys(["affine", "scaled_tanh", "hard_sigmoid"], 2),
}


def _activation(function: Function, clip: float | None) -> Activation:
    name, *parameters = (function,) if isinstance(function, str) else function
    count = _PARAMETER_COUNTS[one_of("activation", name, _PARAMETER_COUNTS)]
    if len(parameters) != count:
        raise InputError(f"{name} takes {count} parameters, but got {list(parameters)}")
    alpha, beta = (*parameters, 0, 0)[:2]
    return Activation(name.replace("_", ""), alpha, beta, clip)


@dataclass(frozen=True)
class _Layer:
    cell: str
    arity: int  # how many activations it has
    activations: Sequence[Function]
    clip: float | None
    direction: str

    def functions(self, direction: int, directions: int) -> list[Activation]:
        if len(self.activations) not in (self.arity, self.arity * directions):
            raise InputError(f"it needs {self.arity} activations, but got {self.activations}")
        first = direction * self.arity % len(self.activations)
        # The clip bounds the gates, and not an LSTM's cell on its way out.
        clips = (self.clip, self.clip, None)[: self.arity]
        return list(map(_activation, self.activations[first : first + self.arity], clips))

    def run(
        self,
        x: Value,
        w: Value,
        r: Value,
        bias: Value | None,
        lengths: Value | None,
        initial: Sequence[Value | None],
        peepholes: Value | None = None,
    ) -> list[Value]:
        directions = _REVERSED[one_of("direction", self.direction, _REVERSED)]
        message = f"{self.direction} weights {list(w.shape)} do not fit the input {list(x.shape)}"
        if not x.rank == w.rank == r.rank == 3:
            raise InputError(message)
        graph, hidden = x.graph, x.graph.guards.fix(r.shape[2])
        graph.guards.require_equal(w.shape[0], len(directions), message)
        zeros = creation.full(graph, (len(directions), x.shape[1], hidden), 0, x.dtype)
        state = views.concat([zeros if each is None else each for each in initial], 2)
        outputs, finals = [], []
        for i, reverse in enumerate(directions):
            inputs = x @ swap_last(w[i])
            extra = (
                creation.full(graph, (3, hidden), 0, x.dtype) if peepholes is None else peepholes[i]
            )
            if bias is not None:
                own, recurrent = views.split(bias[i], [recurrence.GATES[self.cell] * hidden] * 2)
                if self.cell.startswith("gru"):  # the reset gate may scale the last of these
                    extra, recurrent = recurrent, views.pad(recurrent[: 2 * hidden], [(0, hidden)])
                inputs = inputs + (own + recurrent)
            functions = self.functions(i, len(directions))
            y, final = recurrence.recurrent(
                self.cell, functions, inputs, r[i], state[i], extra, lengths, reverse=reverse
            )
            outputs.append(y)
            finals.append(final)
        final = views.stack(finals)
        return [views.stack(outputs, 1), *views.split(final, [hidden] * len(initial), 2)]


def rnn(
    x: Value,
    weights: Value,
    recurrent_weights: Value,
    bias: Value | None = None,
    *,
    hidden: Value | None = None,
    lengths: Value | None = None,
    direction: str = "forward",
    activations: Sequence[Function] = ("tanh",),
    clip: float | None = None,
) -> tuple[Value, Value]:
    """Every hidden state, as (time, directions, batch, width), and the last one.

    `x` is (time, batch, features). The weights are (directions, gates × width, features or width).
    `bias` is (directions, 2 × gates × width), with the recurrent half second. `hidden` is the first
    state, (directions, batch, width). Past its entry in `lengths`, a sequence's output is 0.
    `direction` is forward, reverse or bidirectional. `clip` bounds the activations' arguments.

    `activations` lists those of one direction or of each. One is relu, tanh, sigmoid, softsign or
    softplus, or a tuple of a name and all its parameters, for leaky_relu, thresholded_relu, elu,
    affine, scaled_tanh and hard_sigmoid.
    """
    layer = _Layer("rnn", 1, activations, clip, direction)
    y, last = layer.run(x, weights, recurrent_weights, bias, lengths, [hidden])
    return y, last


def gru(
    x: Value,
    weights: Value,
    recurrent_weights: Value,
    bias: Value | None = None,
    *,
    hidden: Value | None = None,
    lengths: Value | None = None,
    direction: str = "forward",
    activations: Sequence[Function] = ("sigmoid", "tanh"),
    clip: float | None = None,
    linear_before_reset: bool = False,
) -> tuple[Value, Value]:
    """As `rnn`, with the gates in the order update, reset, new.

    With `linear_before_reset`, the reset gate scales the recurrent product, as in PyTorch.
    """
    cell = "gru_reset_after" if linear_before_reset else "gru"
    layer = _Layer(cell, 2, activations, clip, direction)
    y, last = layer.run(x, weights, recurrent_weights, bias, lengths, [hidden])
    return y, last


def lstm(
    x: Value,
    weights: Value,
    recurrent_weights: Value,
    bias: Value | None = None,
    *,
    hidden: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
    lengths: Value | None = None,
    direction: str = "forward",
    activations: Sequence[Function] = ("sigmoid", "tanh", "tanh"),
    clip: float | None = None,
    coupled: bool = False,
) -> tuple[Value, Value, Value]:
    """As `rnn`, with the gates in the order input, output, forget, new. The last cell comes third.

    `peepholes` is (directions, 3 × width). If `coupled`, the forget gate is 1 less the input gate.
    """
    layer = _Layer("lstm_coupled" if coupled else "lstm", 3, activations, clip, direction)
    y, hidden, cell = layer.run(
        x, weights, recurrent_weights, bias, lengths, [hidden, cell], peepholes
    )
    return y, hidden, cell
