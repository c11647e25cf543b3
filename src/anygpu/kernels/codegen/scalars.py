"""Slang for single elements: their types, their bits and the pointwise primitives on them."""

from collections.abc import Sequence

import numpy as np

from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Op

_OPERATORS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "negative": "-{}",
    "absolute": "abs({})",
    "floor": "floor({})",
    "equal": "{} == {}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "is_nan": "isnan({})",
    "bitwise_and": "{} & {}",
    "bitwise_or": "{} | {}",
    "bitwise_xor": "{} ^ {}",
    "invert": "~{}",
    "where": "select({}, {}, {})",
    "divide_exact": "op_divide({}, {})",
    "pack": "{}",
}
# Compilers would cancel and regroup the terms of plain sums.
_FLOAT_OPERATORS = {"add": "strict_sum({}, {})", "subtract": "strict_sum({}, -({}))"}
_LOGICAL_OPERATORS = {
    "bitwise_and": "and({}, {})",
    "bitwise_or": "or({}, {})",
    "bitwise_xor": "{} != {}",
    "invert": "!{}",
}


def type_name(dtype: DType) -> str:
    """The type that elements have in registers, where nothing is narrower than 32 bits."""
    if dtype == dtypes.bool_:
        return "bool"
    if dtype in dtypes.FLOATS:
        return "double" if dtype.itemsize == 8 else "float"
    name = "uint" if dtype in dtypes.UNSIGNED else "int"
    return f"{name}64_t" if dtype.itemsize == 8 else name


def from_words(dtype: DType, words: Sequence[str], part: str = "0") -> str:
    """The element that fills `words`, or that is number `part` in its word."""
    if dtype.itemsize < 4:
        return f"unpack_{dtype.name}({words[0]}, {part})"
    bits = words[0] if len(words) == 1 else f"uint64_t({words[0]}) | uint64_t({words[1]}) << 32"
    return f"bit_cast<{type_name(dtype)}>({bits})"


def register_type(dtype: DType) -> DType:
    """The type that `type_name` names."""
    if dtype.itemsize >= 4:
        return dtype
    return dtypes.float32 if dtype in dtypes.FLOATS else np.dtype(f"{dtype.kind}4")


def elements(dtype: DType, words: Sequence[str]) -> list[str]:
    """All the elements that `words` hold."""
    if dtype.itemsize == 8:
        return [from_words(dtype, words[i : i + 2]) for i in range(0, len(words), 2)]
    return [from_words(dtype, [w], str(part)) for w in words for part in range(4 // dtype.itemsize)]


def to_words(dtype: DType, elements: Sequence[str]) -> list[str]:
    """The words that hold `elements`. The last one is filled up with zeros."""
    if dtype.itemsize == 8:
        shifts = ("", " >> 32")
        return [f"uint(bit_cast<uint64_t>({x}){shift})" for x in elements for shift in shifts]
    if dtype.itemsize == 4:
        return [f"bit_cast<uint>({x})" for x in elements]
    count = 4 // dtype.itemsize
    name = dtype.name if dtype in dtypes.FLOATS else 8 * dtype.itemsize
    items = [x if dtype in dtypes.FLOATS else f"uint({x})" for x in elements]
    items += ["0"] * (-len(items) % count)
    return [f"pack_{name}({', '.join(items[i : i + count])})" for i in range(0, len(items), count)]


def narrowed(dtype: DType, code: str) -> str:
    """A narrow integer overflows as it would in its own width."""
    if dtype in dtypes.INTEGERS and dtype.itemsize < 4:
        return from_words(dtype, [f"uint({code})"])
    return code


def cast(source: DType, target: DType, x: str) -> str:
    if target == dtypes.bool_:
        return f"!({x} == 0)"
    if target in (dtypes.float16, dtypes.bfloat16):
        return from_words(target, [f"{target.name}_bits(float({x}))"])
    if source in dtypes.FLOATS and target in dtypes.INTEGERS and target.itemsize < 4:
        x = f"int({x})"
    return narrowed(target, f"{type_name(target)}({x})")


def pointwise(op: Op, source: DType, target: DType, operands: Sequence[str]) -> str:
    """`source` is the type of the last operand."""
    if op.name == "cast":
        return cast(source, target, operands[0])
    if op.name == "bitcast":
        return from_words(target, to_words(source, operands))
    if op.name == "absolute" and source in dtypes.UNSIGNED:
        return operands[0]
    template = _OPERATORS.get(op.name, f"op_{op.name}({', '.join(['{}'] * len(operands))})")
    if source == dtypes.bool_:
        template = _LOGICAL_OPERATORS.get(op.name, template)
    elif source in dtypes.FLOATS:
        template = _FLOAT_OPERATORS.get(op.name, template)
    return narrowed(target, template.format(*operands))
