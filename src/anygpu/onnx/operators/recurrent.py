"""RNN, GRU and LSTM."""

from collections.abc import Sequence

from anygpu import ops
from anygpu.ir.graph import Value
from anygpu.onnx.registry import choose, operator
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


def _check_width(r: Value, hidden_size: int | None) -> None:
    if hidden_size and r.rank:
        message = f"hidden_size does not fit {list(r.shape)}"
        r.graph.guards.require_equal(r.shape[-1], hidden_size, message)


def _time_first(x: Value, layout: int) -> Value:
    return ops.move_axis(x, 0, 1) if layout else x


def _state(x: Value | None, layout: int) -> Value | None:
    return None if x is None else _time_first(x, layout)


def _outputs(outputs: Sequence[Value], layout: int) -> list[Value]:
    y, *states = outputs
    return [ops.move_axis(y, 2, 0) if layout else y, *(_time_first(x, layout) for x in states)]


@operator("RNN", since=7)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Value]:
    _check_width(r, hidden_size)
    names = activations[: 2 if direction == "bidirectional" else 1] or ["Tanh"]
    outputs = ops.rnn(
        _time_first(x, layout),
        w,
        r,
        bias,
        hidden=_state(initial_h, layout),
        lengths=lengths,
        direction=direction,
        activations=_functions(names, activation_alpha, activation_beta),
        clip=clip,
    )
    return _outputs(outputs, layout)


@operator("GRU", since=7)
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    _check_width(r, hidden_size)
    names = activations or ["Sigmoid", "Tanh"]
    outputs = ops.gru(
        _time_first(x, layout),
        w,
        r,
        bias,
        hidden=_state(initial_h, layout),
        lengths=lengths,
        direction=direction,
        activations=_functions(names, activation_alpha, activation_beta),
        clip=clip,
        linear_before_reset=bool(linear_before_reset),
    )
    return _outputs(outputs, layout)


@operator("LSTM", since=7)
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
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Value]:
    _check_width(r, hidden_size)
    names = activations or ["Sigmoid", "Tanh", "Tanh"]
    outputs = ops.lstm(
        _time_first(x, layout),
        w,
        r,
        bias,
        hidden=_state(initial_h, layout),
        lengths=lengths,
        direction=direction,
        activations=_functions(names, activation_alpha, activation_beta),
        clip=clip,
        cell=_state(initial_c, layout),
        peepholes=peepholes,
        coupled=bool(input_forget),
    )
    return _outputs(outputs, layout)
