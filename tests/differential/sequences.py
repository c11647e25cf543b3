"""Recurrent layers."""

from anygpu import ops
from anygpu.ops.recurrence import GATES
from tests.differential.draft import FLOATS
from tests.differential.steps import step

_FUNCTIONS = ("tanh", "relu", "softsign", ("hard_sigmoid", 0.25, 0.5), ("leaky_relu", 0.5))


def spelled_cell(cell, functions, inputs, weights, state, extra):
    """The state after one step, by ONNX's equations."""
    width, (f, *others) = weights.shape[1], functions
    x, r = (ops.split(y, [width] * GATES[cell], axis) for y, axis in ((inputs, 1), (weights, 0)))
    r, h = [ops.transpose(y) for y in r], state[:, :width]
    if cell == "rnn":
        return f(x[0] + h @ r[0])
    if cell.startswith("gru"):
        update, reset = f(x[0] + h @ r[0]), f(x[1] + h @ r[1])
        old = (reset * h) @ r[2] + extra[2] if cell == "gru" else reset * (h @ r[2] + extra[2])
        return (1 - update) * others[0](x[2] + old) + update * h
    c = state[:, width:]
    admit = f(x[0] + h @ r[0] + extra[0] * c)
    forget = f(x[2] + h @ r[2] + extra[2] * c) if cell == "lstm" else 1 - admit
    c = forget * c + admit * others[0](x[3] + h @ r[3])
    return ops.concat([f(x[1] + h @ r[1] + extra[1] * c) * others[1](c), c], 1)


@step(4)
def recurrent(d):
    """Of few steps, since a bound grows with each."""
    x = None if d.chance(0.5) else d.existing(lambda x: x.rank == 3 and d.largest(x.shape[0]) < 9)
    x = x or d.fresh([d.size(5), d.size(5), d.size(17)], d.dtype(FLOATS))
    x = x if x.dtype in FLOATS else d.cast(x, d.dtype(FLOATS))
    name, direction = d.pick("rnn", "gru", "lstm"), d.pick("forward", "reverse", "bidirectional")
    (_, batch, depth), width = x.shape, d.fixed(4, 3, 8, 1, 16, 33, 64, 130)
    ways, gates = 1 + (direction == "bidirectional"), GATES[name] * width
    operands = [x, d.weights((ways, gates, depth), x.dtype)]
    operands.append(d.weights((ways, gates, width), x.dtype, "scale" if width > 8 else "weights"))
    operands += [d.weights((ways, 2 * gates), x.dtype)] * d.chance(0.6)
    optional = {"hidden": (ways, batch, width)}
    if name == "lstm":
        optional |= {"cell": (ways, batch, width), "peepholes": (ways, 3 * width)}
    options = {k: d.fresh(shape, x.dtype) for k, shape in optional.items() if d.chance(0.4)}
    if d.chance(0.3):
        codes = d.fresh((batch,), "int32", "normal")
        options["lengths"] = d.let(f"ops.mod({codes}, {x.length(0)} + 1)")
    if d.chance(0.3):
        gate = () if name == "rnn" else ("sigmoid",)
        options["activations"] = (*gate, *[d.pick(*_FUNCTIONS)] * (1 + (name == "lstm")))
    options |= {"direction": direction, "clip": d.pick(None, None, 1.5)}
    if flag := {"gru": "linear_before_reset", "lstm": "coupled"}.get(name):
        options[flag] = d.chance(0.4)
    arguments = [*map(str, operands), *(f"{k}={x!r}" for k, x in options.items())]
    return d.let(f"ops.{name}({', '.join(arguments)})[{d.pick(0, 0, 1, -1)}]")
