"""Finds the steps from quantised constants to a product's weights, and reads those cheaply."""

from collections.abc import Callable
from typing import NamedTuple

from anygpu.ir import dtypes
from anygpu.ir.graph import Source, Value
from anygpu.ir.sizes import Shape
from anygpu.kernels.codegen.function import Mask, Term
from anygpu.kernels.codegen.reader import Reader
from anygpu.ops import elementwise

_NEVER_WRAPPING = {*dtypes.FLOATS, dtypes.int32}
ZERO, ONE = Term("0.0"), Term("1.0")

IsStored = Callable[[Value], object]


class Element(NamedTuple):
    value: Value
    at: Shape


class Field(NamedTuple):
    """`word >> shift & mask`."""

    word: Element
    shift: Element
    mask: int


class Affine(NamedTuple):
    """`(code - zero) * scale`."""

    scale: Element | None
    zero: Element | None
    code: Element


def _is_step(is_stored: IsStored, value: Value) -> bool:
    return value.source is Source.CONSTANTS and not is_stored(value)


def unwrapped(is_stored: IsStored, value: Value, index: Shape) -> Element:
    """What lies behind views and casts, so that weights are not rounded on their way."""
    while _is_step(is_stored, value):
        if value.op.index is not None:
            index = value.op.index(value, index)
        elif value.op is not elementwise.CAST or value.dtype not in dtypes.FLOATS:
            break
        value = value.inputs[0]
    return Element(value, index)


def affine_of(is_stored: IsStored, weights: Value, index: Shape) -> Affine:
    others: list[Element | None] = []
    for op in (elementwise.multiply.op, elementwise.subtract.op):
        weights, index = unwrapped(is_stored, weights, index)
        if _is_step(is_stored, weights) and weights.op is op and weights.dtype in _NEVER_WRAPPING:
            weights, other = weights.inputs
            others.append(unwrapped(is_stored, other, index))
        else:
            others.append(None)
    return Affine(others[0], others[1], unwrapped(is_stored, weights, index))


def field_of(is_stored: IsStored, element: Element) -> Field | None:
    """If it is a few bits of a word, which each integer type on the way holds."""
    (value, index), most = element, 255
    while _is_step(is_stored, value) and value.op is elementwise.CAST:
        if value.dtype not in dtypes.INTEGERS:
            return None
        most = min(most, int(dtypes.highest(value.dtype)))
        value, index = unwrapped(is_stored, value.inputs[0], index)
    if not _is_step(is_stored, value) or value.op is not elementwise.bitwise_and.op:
        return None
    shifted, mask = value.inputs[0], elementwise.constant_number(value.inputs[1])
    if not _is_step(is_stored, shifted) or shifted.op is not elementwise.shift_right.op:
        return None
    if value.dtype not in (dtypes.uint8, dtypes.uint32) or mask is None or mask > most:
        return None
    word, shift = (unwrapped(is_stored, x, index) for x in shifted.inputs)
    return Field(word, shift, int(mask))


def as_float(reader: Reader, element: Element | None, absent: Term, mask: Mask = ()) -> Term:
    if element is None:
        return absent
    if (field := field_of(reader.problem.source, element)) is None:
        term = reader.read(*element, mask)
        return Term(f"float({term.code})", term.varying)
    word, shift = reader.read(*field.word, mask), reader.read(*field.shift, mask)
    return reader.let("float", f"bit_field({word.code}, {shift.code}, {field.mask})", word, shift)


def affine_terms(reader: Reader, weights: Value, index: Shape, mask: Mask = ()) -> list[Term]:
    """The scale, the zero point and the code of a weight, as floats."""
    parts = affine_of(reader.problem.source, weights, index)
    return [as_float(reader, *each, mask) for each in zip(parts, (ONE, ZERO, ZERO), strict=True)]


def dequantised(scale: Term, zero: Term, code: Term) -> Term:
    varying = scale.varying or zero.varying or code.varying
    return Term(f"({code.code} - {zero.code}) * {scale.code}", varying)
