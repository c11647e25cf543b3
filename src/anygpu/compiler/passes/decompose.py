"""Replaces each composite that no kernel can take with its decomposition."""

from collections.abc import Sequence

from anygpu.ir.graph import Value, walk
from anygpu.ir.rewrite import rewrite
from anygpu.kernels.support import needs_decomposing


def _rule(value: Value) -> Value | None:
    if value.op.decomposition is None or not needs_decomposing(value):
        return None
    return value.op.decomposition(*value.inputs, **value.attrs)


def decompose(outputs: Sequence[Value]) -> list[Value]:
    while any(map(needs_decomposing, walk(outputs))):  # a decomposition may hold composites
        outputs = rewrite(outputs, _rule)
    return list(outputs)
