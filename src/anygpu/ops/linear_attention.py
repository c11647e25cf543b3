"""Linear attention, whose state is a matrix for each head that every token updates."""

import numpy as np

from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Kind, Op, Value
from anygpu.ops import creation, views

_MOST_STEPS = 8192  # in one dispatch, which keeps it under software drivers' limit on iterations


def _linear_attention(
    q: Array, k: Array, v: Array, kept: Array, rate: Array, state: Array, delta: bool, every: bool
) -> Array:
    outputs, states = [], []
    for t in range(q.shape[2]):
        state, update = state * kept[:, :, t, :, None], v[:, :, t, None]
        if delta:
            update = rate[:, :, t, None] * (update - k[:, :, t, None] @ state)
        states.append(state := state + k[:, :, t, :, None] * update)
        outputs.append(q[:, :, t, None] @ state)
    return np.concatenate([*outputs, state, *(states if every else ())], 2)


# All inputs are (batch, heads, rows, columns). The result's rows are each token's output, then the
# last state and, with `every`, the state after each token.
LINEAR_ATTENTION = Op("linear_attention", Kind.KERNEL, _linear_attention)


def linear_attention(
    q: Value,
    k: Value,
    v: Value,
    state: Value,
    kept: Value | None = None,
    rate: Value | None = None,
    *,
    every: bool = False,
) -> tuple[Value, Value, Value]:
    """The outputs, the last state, and each token's state if `every`. All are float32.

    A token multiplies the state's rows by `kept`, and adds its key times its value. With a `rate`,
    it adds only that share of what the state does not yet hold for its key: the delta rule.
    """
    (*heads, length, _), graph = q.shape, q.graph
    depth, columns = graph.guards.fix(q.shape[-1]), v.shape[-1]
    ones = creation.scalar(graph, 1, dtypes.float32)
    operands = [
        views.broadcast_to(ones if x is None else x, (*heads, length, width))
        for x, width in ((q, depth), (k, depth), (v, columns), (kept, depth), (rate, 1))
    ]
    state, outputs, states = views.broadcast_to(state, (*heads, depth, columns)), [], []
    start, is_last = 0, False
    while not is_last:
        is_last = graph.guards.at_most(length, start + _MOST_STEPS)
        steps = length - start if is_last else _MOST_STEPS
        inputs = [*(views.narrow(x, 2, start, steps) for x in operands), state]
        rows = (steps, depth, steps * depth * every)
        shape, attrs = (*heads, sizes.total(rows), columns), {"delta": rate is not None}
        result = graph.add(LINEAR_ATTENTION, inputs, dtypes.float32, shape, every=every, **attrs)
        output, state, each = views.split(result, rows, 2)
        outputs.append(output)
        states.append(views.reshape(each, (*heads, steps * every, depth, columns)))
        start += _MOST_STEPS
    return views.concat(outputs, 2), state, views.concat(states, 2)
