"""Backpropagation through time, for cells with the usual activations.

Once all states are known, the gates of all steps can be computed at once. What is left to do in
order is linear, and the same for every cell.
"""

import numpy as np

from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Kind, Op, Value
from anygpu.ops import activations, creation, elementwise, views
from anygpu.ops.elementwise import cast


def _adjoint(terms: Array, weights: Array, has_cell: bool) -> Array:
    hidden, depth = weights.shape
    found = np.empty((*terms.shape[:2], depth + hidden), terms.dtype)
    later, carry = np.split(np.zeros(found.shape[1:], terms.dtype), [depth], 1)
    for time in reversed(range(len(terms))):
        given, keep, *factors = np.split(terms[time], terms.shape[2] // hidden, 1)
        of_h = given + later @ weights.T
        of_state = (factors.pop() * of_h + factors.pop() if has_cell else of_h) + carry
        last = factors.pop() * (of_h if has_cell else of_state)
        later, carry = np.concatenate([*(x * of_state for x in factors), last], 1), keep * of_state
        found[time] = np.concatenate([later, of_state], 1)
    return found


# Its inputs are terms[time, batch, parts * hidden] and weights[hidden, gates * hidden]. The parts
# are the gradient given for h, the share of the state that is kept, and a factor for each gate.
# With `has_cell` the state is c, its given gradient and the slope of h by c follow, and the last
# gate acts on h. The result has each gate's gradient, and then that of the state.
ADJOINT = Op("recurrent_adjoint", Kind.KERNEL, _adjoint)


def _parts(x: Value, hidden: int) -> list[Value]:
    x = cast(x, dtypes.widened(x.dtype))
    return views.split(x, [hidden] * (x.graph.guards.fix(x.shape[-1]) // hidden), -1)


def through_time(
    cell: str,
    grad: Value,
    states: Value,
    earlier: Value,
    inputs: Value,
    held: Value,
    weights: Value,
) -> tuple[Value, Value, Value]:
    """The gradients of `inputs`, of `held`, and of the initial state, given that of `states`.

    The cell is "lstm", "gru", "tanh" or "relu". `earlier` has the state before each step. `inputs`
    and `held` are the products with the input and with that state, whose gates are in PyTorch's
    order, as in `weights`.
    """
    graph, hidden = grad.graph, grad.graph.guards.fix(weights.shape[1])
    (of_h, *of_c), (h, *c), old = (_parts(x, hidden) for x in (grad, states, earlier))
    given, recurrent = _parts(inputs, hidden), _parts(held, hidden)
    sigmoids = [activations.sigmoid(a + b) for a, b in zip(given, recurrent, strict=True)]
    if cell == "lstm":
        admit, keep, _, emit = sigmoids
        new, squashed = elementwise.tanh(given[2] + recurrent[2]), elementwise.tanh(c[0])
        factors = [new * admit * (1 - admit), old[1] * keep * (1 - keep), admit * (1 - new * new)]
        factors += [squashed * emit * (1 - emit), *of_c, emit * (1 - squashed * squashed)]
    elif cell == "gru":
        reset, keep, _ = sigmoids
        new = elementwise.tanh(given[2] + reset * recurrent[2])
        slope = (1 - keep) * (1 - new * new)
        factors = [slope * recurrent[2] * reset * (1 - reset), (old[0] - new) * keep * (1 - keep)]
        factors.append(slope * reset)
    else:
        keep = creation.full(graph, h.shape, 0, h.dtype)
        factors = [1 - h * h if cell == "tanh" else cast(h > 0, h.dtype)]

    depth, wide = weights.shape[0], cast(weights, h.dtype)
    operands = [views.concat([of_h, keep, *factors], -1), views.transpose(weights)]
    shape = (*h.shape[:2], depth + hidden)
    found = graph.add(ADJOINT, operands, h.dtype, shape, has_cell=cell == "lstm")
    of_held, of_state = views.split(found, [depth, hidden], -1)
    of_inputs, through, kept = of_held, of_held[0] @ wide, keep[0] * of_state[0]
    if cell == "gru":  # the new gate's input is not reset
        of_inputs = views.concat([of_held[..., : 2 * hidden], slope * of_state], -1)
    return of_inputs, of_held, views.concat([through, kept], -1) if c else through + kept
