"""Folds constant scales and shifts of channels, such as a batch norm, into the convolution before.

It applies where the weights are constant and nothing else reads the steps in between. Weights of
16 bits would be rounded anew, and might vanish or overflow, so those keep their scales apart.
"""

from collections.abc import Sequence
from typing import NamedTuple

from anygpu.compiler.passes.algebra import ADD, MULTIPLY
from anygpu.ir import dtypes
from anygpu.ir.graph import Source, Value
from anygpu.ir.rewrite import rebuild, users
from anygpu.ops import convolution, views

_MOST_SCALES = 16  # each copies the names of all the nodes before it


class _Affine(NamedTuple):
    conv: Value
    bias: Value | None
    scales: int = 0  # that have been folded in


def _per_channel(value: Value) -> Value | None:
    value = views.unbroadcast(value)
    flat = all(size == 1 for axis, size in enumerate(value.shape) if axis != 1)
    return value if flat and value.source is Source.CONSTANTS else None


def _scaled(affine: _Affine, scale: Value) -> _Affine:
    conv, (x, weights) = affine.conv, affine.conv.inputs
    weights = weights * views.reshape(scale, (-1, *[1] * (weights.rank - 1)))
    with conv.graph.origin(conv.origin + conv.graph.current_origin):
        conv = conv.graph.add(conv.op, [x, weights], conv.dtype, conv.shape, **conv.attrs)
    return _Affine(conv, None if affine.bias is None else affine.bias * scale, affine.scales + 1)


def fold_affine(outputs: Sequence[Value], fp16: bool = False) -> list[Value]:
    readers = users(outputs)
    chains: dict[Value, _Affine] = {}

    def rule(old: Value, new: Value) -> Value | None:
        if new.op is convolution.CONV and new.dtype in dtypes.FLOATS:
            if new.inputs[1].source is Source.CONSTANTS:
                chains[old] = _Affine(new, None)
            return None
        if new.op not in (ADD, MULTIPLY):
            return None
        for x, other in zip(old.inputs, reversed(new.inputs), strict=True):
            constant = _per_channel(other)
            if x in chains and len(readers[x]) == 1 and constant is not None:
                conv, bias, scales = chains[x]
                is_narrow = fp16 or new.dtype.itemsize == 2
                if scales == _MOST_SCALES or (new.op is MULTIPLY and is_narrow):
                    return None
                if new.op is MULTIPLY:
                    conv, bias, scales = _scaled(chains[x], constant)
                else:
                    bias = constant if bias is None else bias + constant
                chains[old] = _Affine(conv, bias, scales)
                return conv if bias is None else conv + bias
        return None

    return rebuild(outputs, rule)
