"""Chooses the type that each value is stored in. Arithmetic is in float32 either way.

With `fp16`, float32 activations and weights are stored in float16, but not masks, positions,
squares or sums. In a float16 model, such overflow-prone intermediates are stored in float32. A
store that overflows all the same is reported, and the run is repeated with that value widened.
"""

import enum
from collections.abc import Iterator, Sequence

import numpy as np

from anygpu.compiler.constants import parts_of
from anygpu.compiler.passes.algebra import DIVIDE, MULTIPLY
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array, DType
from anygpu.ir.graph import CONSTANT, SIZES, Kind, Op, Source, Value, walk
from anygpu.ir.rewrite import rewrite, users
from anygpu.kernels.codegen.overflow import FLOAT16_LARGEST, MEANT_AS_INFINITY
from anygpu.kernels.problem import PACK, PLAIN_VIEWS, base_of
from anygpu.ops import (
    attend,
    convolution,
    creation,
    elementwise,
    matrix,
    norms,
    reductions,
)

_SMALLEST_TABLE = 1 << 16  # elements; a constant this large is an embedding or the like

_PRODUCTS = (*matrix.MATMULS, convolution.CONV)
_BOUNDED = {"sqrt", "log", "log1p", "tanh", "erf", "normal_cdf", "sin", "cos"}


def _narrow(x: Array) -> Array:
    rounded = x.astype(np.float16).astype(np.float32)
    return np.where(np.isinf(rounded) & (np.abs(x) < MEANT_AS_INFINITY), x, rounded)


# A cast from float32 to float16 that leaves overflowing to the store, which can report it.
NARROW = Op("narrow", Kind.POINTWISE, _narrow)


def narrow(x: Value) -> Value:
    return x.graph.add(NARROW, [elementwise.cast(x, dtypes.float32)], dtypes.float16, x.shape)


class _Nature(enum.IntEnum):
    """A pointwise result has the greatest nature among its operands."""

    UNKNOWN = 0  # an input or a constant: narrowed only for a product to multiply
    POSITION = 1  # an integer at heart, which float16 holds only up to 2,048
    ACTIVATION = 2
    LARGE = 3


def matrix_operands(value: Value) -> Sequence[Value]:
    """The inputs that a kernel multiplies as matrices."""
    count = 2 if value.op in _PRODUCTS else 3 if value.op is attend.ATTENTION else 0
    return value.inputs[:count]


def _fits_float16(array: Array) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(array.astype(np.float16), array)


def _constant_nature(array: Array) -> _Nature:
    if array.dtype == dtypes.float16 or not array.size:
        return _Nature.UNKNOWN
    if not -FLOAT16_LARGEST <= array.min() <= array.max() <= FLOAT16_LARGEST:
        finite = np.abs(array[np.isfinite(array)])
        return _Nature.LARGE if finite.max(initial=0) > FLOAT16_LARGEST else _Nature.UNKNOWN
    return _Nature.UNKNOWN


def _nature(value: Value, operands: list[_Nature]) -> _Nature:
    op = value.op
    if op is CONSTANT:
        return max(map(_constant_nature, parts_of(value)))
    if op in (creation.IOTA, SIZES):
        return _Nature.POSITION
    if op is elementwise.CAST and value.inputs[0].dtype in dtypes.INTEGERS:
        codes = value.inputs[0].dtype.itemsize == 1 or value.source is Source.CONSTANTS
        return _Nature.UNKNOWN if codes else _Nature.POSITION
    if op in (norms.NORMALIZE, attend.ATTENTION):
        return _Nature.ACTIVATION
    if op is norms.SOFTMAX:  # small probabilities would underflow
        return _Nature.UNKNOWN
    if op in _PRODUCTS:
        return max(operands, default=_Nature.UNKNOWN) or _Nature.ACTIVATION
    if (
        op in (elementwise.exp.op, elementwise.POWER)
        or (op is MULTIPLY and value.inputs[0] is value.inputs[1])
        or (op is reductions.REDUCE and value.attrs["how"] in ("sum", "prod"))
    ):
        return _Nature.LARGE
    nature = max(operands, default=_Nature.UNKNOWN)
    if op.name in _BOUNDED or (op is DIVIDE and operands[1] is _Nature.LARGE):
        return _Nature.ACTIVATION if nature >= _Nature.ACTIVATION else _Nature.UNKNOWN
    return nature


def _widened_products(outputs: Sequence[Value]) -> Iterator[Value]:
    """The 16-bit products that only a cast to float32 reads, and their copies on the way there.

    Such are attention's scores, which are written so in order never to be rounded.
    """
    readers = users(outputs)
    for product in walk(outputs):
        if product.op not in _PRODUCTS or dtypes.widened(product.dtype) == product.dtype:
            continue
        way = [product]
        while len(readers[way[-1]]) == 1 and (reader := readers[way[-1]][0]) is not None:
            if reader.op is elementwise.CAST and reader.dtype == dtypes.float32:
                yield from way
            if reader.op not in (*PLAIN_VIEWS, PACK):
                break
            way.append(reader)


def storage_types(outputs: Sequence[Value], fp16: bool) -> dict[Value, DType]:
    """The values that are not stored in their own type, should they be stored at all."""
    natures: dict[Value, _Nature] = {}
    multiplied: set[Value] = set()
    for value in walk(outputs):
        if value.dtype == dtypes.float16 or (fp16 and value.dtype == dtypes.float32):
            nature = _nature(value, [natures[x] for x in value.inputs if x in natures])
            natures[value] = nature
            if nature is _Nature.ACTIVATION:
                multiplied.update(map(base_of, matrix_operands(value)))

    types = dict.fromkeys(_widened_products(outputs), dtypes.float32)
    for value, nature in natures.items():
        array = value.attrs.get("array")
        table = array is not None and array.size >= _SMALLEST_TABLE
        if value.dtype == dtypes.float16:
            is_folded = array is not None and not table and not _fits_float16(np.asarray(array))
            is_large = nature is _Nature.LARGE and value.op not in (elementwise.CAST, NARROW)
            if (is_large or is_folded) and value not in multiplied:
                types[value] = dtypes.float32
        elif nature is _Nature.ACTIVATION or (not nature and (table or value in multiplied)):
            types[value] = dtypes.float16
    return types


def without_overflowing_casts(outputs: Sequence[Value]) -> list[Value]:
    """What a layer has computed keeps its size through a cast to float16.

    Any other cast, such as a mask's, may be meant to give an infinity.
    """
    computed: set[Value] = set()

    def rule(value: Value) -> Value | None:
        is_layer = value.op in (*_PRODUCTS, attend.ATTENTION, norms.NORMALIZE)
        if value.dtype == dtypes.bool_ or not (is_layer or computed.intersection(value.inputs)):
            return None
        if value.op is elementwise.CAST and value.dtype == dtypes.float16:
            value = narrow(value.inputs[0])
        computed.add(value)
        return value

    return rewrite(outputs, rule)


def as_large_as(large: Value, later: Sequence[Value], layers: int) -> set[Value]:
    """It, and those of the `later` values that inherit its size through so many layers at most.

    With none, no operand of a product is among them, since the product would be slower for it.
    """
    left = {large: layers}
    for value in later:
        if (allowed := max((left.get(x, -1) for x in value.inputs), default=-1)) < 0:
            continue
        is_layer = value.op.kind is Kind.KERNEL and value.op is not reductions.REDUCE
        if value.op.name not in _BOUNDED and value.dtype in dtypes.FLOATS and allowed >= is_layer:
            left[value] = allowed - is_layer
    operands = {base_of(x) for value in later for x in matrix_operands(value)}
    return {x for x, allowed in left.items() if x is large or allowed or x not in operands}
