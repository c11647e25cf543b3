"""One step of an LSTM or a GRU, after the matrix products, and its gradient."""

from anygpu import ops
from anygpu.ir.graph import Value
from anygpu.torch.lowerings.operands import wide
from anygpu.torch.lowerings.registry import aten, lowering


def _parts(x: Value, count: int, bias: Value | None = None) -> list[Value]:
    x = wide(x) if bias is None else wide(x) + wide(bias)
    return ops.split(x, [x.shape[1] // count] * count, 1)


def _in_type_of(like: Value, *results: Value | None) -> tuple[Value | None, ...]:
    return tuple(None if x is None else ops.cast(x, like.dtype) for x in results)


@lowering(aten._thnn_fused_lstm_cell)
def lstm_cell(
    from_input: Value,
    from_hidden: Value,
    cell: Value,
    input_bias: Value | None = None,
    hidden_bias: Value | None = None,
) -> tuple[Value | None, ...]:
    pairs = zip(_parts(from_input, 4, input_bias), _parts(from_hidden, 4, hidden_bias), strict=True)
    gates = [ops.tanh(a + b) if i == 2 else ops.sigmoid(a + b) for i, (a, b) in enumerate(pairs)]
    admit, keep, candidate, emit = gates
    new = keep * wide(cell) + admit * candidate
    return _in_type_of(cell, emit * ops.tanh(new), new, ops.concat(gates, 1))


@lowering(aten._thnn_fused_lstm_cell_backward_impl)
def lstm_cell_backward(
    of_hidden: Value | None,
    of_cell: Value | None,
    old: Value,
    new: Value,
    gates: Value,
    has_bias: bool,
) -> tuple[Value | None, ...]:
    if of_hidden is None and of_cell is None:
        return None, None, None
    admit, keep, candidate, emit = _parts(gates, 4)
    zeros, squashed = ops.full(new.graph, new.shape, 0, keep.dtype), ops.tanh(wide(new))
    hidden, cell = (zeros if x is None else wide(x) for x in (of_hidden, of_cell))
    cell = cell + hidden * emit * (1 - squashed * squashed)
    parts = [
        cell * candidate * admit * (1 - admit),
        cell * wide(old) * keep * (1 - keep),
        cell * admit * (1 - candidate * candidate),
        hidden * squashed * emit * (1 - emit),
    ]
    of_gates = ops.concat(parts, 1)
    return _in_type_of(
        new, of_gates, cell * keep, ops.reduce_sum(of_gates, 0) if has_bias else None
    )


@lowering(aten._thnn_fused_gru_cell)
def gru_cell(
    from_input: Value,
    from_hidden: Value,
    hidden: Value,
    input_bias: Value | None = None,
    hidden_bias: Value | None = None,
) -> tuple[Value | None, ...]:
    given, held = _parts(from_input, 3, input_bias), _parts(from_hidden, 3, hidden_bias)
    reset, keep = (ops.sigmoid(given[i] + held[i]) for i in range(2))
    candidate = ops.tanh(given[2] + reset * held[2])
    saved = ops.concat([reset, keep, candidate, wide(hidden), held[2]], 1)
    return _in_type_of(hidden, candidate + keep * (wide(hidden) - candidate), saved)


@lowering(aten._thnn_fused_gru_cell_backward)
def gru_cell_backward(grad: Value, saved: Value, has_bias: bool) -> tuple[Value | None, ...]:
    reset, keep, candidate, hidden, held = _parts(saved, 5)
    of_candidate = wide(grad) * (1 - keep) * (1 - candidate * candidate)
    shared = [
        of_candidate * held * reset * (1 - reset),
        wide(grad) * (hidden - candidate) * keep * (1 - keep),
    ]
    of_gates = [ops.concat([*shared, last], 1) for last in (of_candidate, of_candidate * reset)]
    of_biases = [ops.reduce_sum(x, 0) if has_bias else None for x in of_gates]
    return _in_type_of(grad, *of_gates, wide(grad) * keep, *of_biases)
