"""RNN, GRU and LSTM."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from anygpu import ops
from anygpu.ir.graph import Value
from anygpu.onnx.registry import choose, grouped, operator
from anygpu.ops.recurrent_layers import Function

Floats = tuple[float, ...]

# Our name for each function, and the defaults of alpha and beta if it takes them.
_FUNCTIONS: dict[str, tuple[str, Floats]] = {
    **{name: (name, ()) for name in ("relu", "tanh", "sigmoid", "softsign", "softplus")},
    "leakyrelu": ("leaky_relu", (0.01,)),
    "thresholdedrelu": ("thresholded_relu", (1.0,)),
    "elu": ("elu", (1.0,)),
    "affine": ("affine", (1.0, 0.0)),
    "scaledtanh": ("scaled_tanh", (1.0, 1.0)),
    "hardsigmoid": ("hard_sigmoid", (0.2, 0.5)),
}


def _functions(names: Sequence[str], alphas: Floats, betas: Floats) -> list[Function]:
    supplies = iter(alphas), iter(betas)
    functions: list[Function] = []
    for name in names:
        ours, defaults = choose("activation", name.lower(), _FUNCTIONS)
        functions.append((ours, *map(next, supplies, defaults)))
    return functions


@dataclass(frozen=True, kw_only=True)
class Recurring:
    """The attributes of every kind of recurrent layer."""

    activation_alpha: Floats = ()
    activation_beta: Floats = ()
    activations: Sequence[str] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0

    def time_first(self, x: Value) -> Value:
        return ops.move_axis(x, 0, 1) if self.layout else x

    def state(self, x: Value | None) -> Value | None:
        return None if x is None else self.time_first(x)

    def run(
        self,
        layer: Callable[..., Sequence[Value]],
        activations: Sequence[str],
        x: Value,
        w: Value,
        r: Value,
        bias: Value | None,
        lengths: Value | None,
        initial_h: Value | None,
        **options: Any,
    ) -> list[Value]:
        if self.hidden_size and r.rank:
            message = f"hidden_size does not fit {list(r.shape)}"
            r.graph.guards.require_equal(r.shape[-1], self.hidden_size, message)
        y, *states = layer(
            self.time_first(x),
            w,
            r,
            bias,
            hidden=self.state(initial_h),
            lengths=lengths,
            direction=self.direction,
            activations=_functions(activations, self.activation_alpha, self.activation_beta),
            clip=self.clip,
            **options,
        )
        return [ops.move_axis(y, 2, 0) if self.layout else y, *map(self.time_first, states)]


@operator("RNN", since=7)
@grouped
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    how: Recurring,
) -> list[Value]:
    names = how.activations[: 2 if how.direction == "bidirectional" else 1] or ["Tanh"]
    return how.run(ops.rnn, names, x, w, r, bias, lengths, initial_h)


@operator("GRU", since=7)
@grouped
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    how: Recurring,
    linear_before_reset: int = 0,
) -> list[Value]:
    names, before = how.activations or ["Sigmoid", "Tanh"], bool(linear_before_reset)
    return how.run(ops.gru, names, x, w, r, bias, lengths, initial_h, linear_before_reset=before)


@operator("LSTM", since=7)
@grouped
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    how: Recurring,
    input_forget: int = 0,
) -> list[Value]:
    names = how.activations or ["Sigmoid", "Tanh", "Tanh"]
    own = {"cell": how.state(initial_c), "peepholes": peepholes, "coupled": bool(input_forget)}
    return how.run(ops.lstm, names, x, w, r, bias, lengths, initial_h, **own)
