"""RNN, GRU and LSTM."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from anygpu import ops
from anygpu.errors import InputError, ModelError
from anygpu.ir.graph import Value
from anygpu.onnx.registry import choose, operator
from anygpu.ops import recurrence
from anygpu.ops.matrix import swap_last
from anygpu.ops.recurrence import Activation

Floats = tuple[float, ...]

# The defaults of alpha and beta, for the functions that take them.
_PARAMETERS: dict[str, Floats] = {
    "relu": (),
    "tanh": (),
    "sigmoid": (),
    "softsign": (),
    "softplus": (),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "elu": (1.0,),
    "affine": (1.0, 0.0),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
}
_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_DEFAULTS = {
    "rnn": ["Tanh"],
    "gru": ["Sigmoid", "Tanh"],
    "lstm": ["Sigmoid", "Tanh", "Tanh"],
}


@dataclass(frozen=True)
class _Layer:
    cell: str
    activations: Sequence[str]
    alphas: Floats
    betas: Floats
    clip: float | None
    direction: str
    hidden_size: int | None
    layout: int

    def functions(self, directions: int) -> list[list[Activation]]:
        defaults = _DEFAULTS[self.cell.partition("_")[0]]
        names, each = self.activations or defaults * directions, len(defaults)
        if len(names) < each * directions:
            raise ModelError(f"it needs {each * directions} activations, but has {len(names)}")
        supplies = iter(self.alphas), iter(self.betas)
        flat: list[Activation] = []
        for name in map(str.lower, names):
            wanted = zip(supplies, choose("activation", name, _PARAMETERS), strict=False)
            function = Activation(name, *(next(supply, default) for supply, default in wanted))
            # The clip bounds the gates, and not an LSTM's cell on its way out.
            flat.append(function if len(flat) % each == 2 else replace(function, clip=self.clip))
        return [flat[i * each : (i + 1) * each] for i in range(directions)]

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
        if not x.rank == w.rank == r.rank == 3:
            raise InputError(f"weights {list(w.shape)} do not fit the input {list(x.shape)}")
        graph, hidden = x.graph, self.hidden_size or x.graph.guards.fix(r.shape[2])
        graph.guards.require_equal(r.shape[2], hidden, f"hidden_size does not fit {list(r.shape)}")
        directions = choose("direction", self.direction, _REVERSED)

        def time_first(value: Value) -> Value:
            return ops.move_axis(value, 0, 1) if self.layout else value

        x, gates = time_first(x), recurrence.GATES[self.cell]
        zeros = ops.full(graph, (len(directions), x.shape[1], hidden), 0, x.dtype)
        state = ops.concat([zeros if each is None else time_first(each) for each in initial], 2)
        outputs, finals = [], []
        for i, functions in enumerate(self.functions(len(directions))):
            inputs = x @ swap_last(w[i])
            extra = ops.full(graph, (3, hidden), 0, x.dtype) if peepholes is None else peepholes[i]
            if bias is not None:
                own, recurrent = ops.split(bias[i], [gates * hidden] * 2)
                if self.cell.startswith("gru"):  # the reset gate may scale the last of these
                    extra, recurrent = recurrent, ops.pad(recurrent[: 2 * hidden], [(0, hidden)])
                inputs = inputs + (own + recurrent)
            y, final = recurrence.recurrent(
                self.cell, functions, inputs, r[i], state[i], extra, lengths, reverse=directions[i]
            )
            outputs.append(y)
            finals.append(final)
        y, final = ops.stack(outputs, 1), time_first(ops.stack(finals))
        y = ops.move_axis(y, 2, 0) if self.layout else y
        return [y, *ops.split(final, [hidden] * len(initial), 2)]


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
    layer = _Layer(
        "rnn", activations, activation_alpha, activation_beta, clip, direction, hidden_size, layout
    )
    return layer.run(x, w, r, bias, lengths, [initial_h])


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
    cell = "gru_reset_after" if linear_before_reset else "gru"
    layer = _Layer(
        cell, activations, activation_alpha, activation_beta, clip, direction, hidden_size, layout
    )
    return layer.run(x, w, r, bias, lengths, [initial_h])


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
    cell = "lstm_coupled" if input_forget else "lstm"
    layer = _Layer(
        cell, activations, activation_alpha, activation_beta, clip, direction, hidden_size, layout
    )
    return layer.run(x, w, r, bias, lengths, [initial_h, initial_c], peepholes)
