"""Rounds float16 arithmetic at each step where it leads from integers back to integers.

Elsewhere float32 between the steps only gains accuracy. Here a file's rounded constants rely on
rounded operands: T5 buckets a distance of 16 by int(log(2) / log(16) * 8), which is 2 in float32
and in float16, but 1 with the first logarithm in float32 and the second in float16.
"""

from anygpu.compiler.passes.precision import narrow
from anygpu.ir import dtypes
from anygpu.ir.graph import CONSTANT, Value, walk
from anygpu.ir.rewrite import with_inputs
from anygpu.ops import elementwise

_ROUNDING = {"add", "subtract", "multiply", "divide", "divide_exact", "log", "sqrt"}
_EXACT = {"broadcast", "reshape", "absolute", "negative", "minimum", "maximum", "floor", "ceil"}


def _is_step(value: Value) -> bool:
    return value.op.name in _ROUNDING or value.op.name in _EXACT


def _is_discrete(value: Value) -> bool:
    is_cast = value.op is elementwise.CAST
    return value.op is CONSTANT or (is_cast and value.inputs[0].dtype in dtypes.INTEGERS)


def rounded_stepwise(x: Value) -> Value:
    """`x` is about to be cast to an integer."""
    chain = walk([x], stop=lambda value: not _is_step(value)) if x.dtype == dtypes.float16 else []
    if not chain or not all(_is_step(value) or _is_discrete(value) for value in chain):
        return x
    rebuilt: dict[Value, Value] = {}
    for value in chain:
        new = (
            with_inputs(value, map(rebuilt.__getitem__, value.inputs)) if _is_step(value) else value
        )
        rebuilt[value] = narrow(new) if value.op.name in _ROUNDING else new
    return rebuilt[x]
