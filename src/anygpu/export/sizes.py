"""Prints a module's arithmetic on sizes as steps for anygpu_sizes.c."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.errors import UnsupportedError
from anygpu.export.literals import Source
from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType
from anygpu.module.expressions import Expressions, Place

# The runtime's name for each of a module's operations, and for two that wrap around.
OPERATIONS = {
    **{
        name: name.upper()
        for name in ("add", "multiply", "quotient", "min", "max", "next_power_of_two")
    },
    **{"==": "EQUAL", "!=": "UNEQUAL", ">=": "AT_LEAST"},
    **{f"wrapping {name}": f"WRAPPING_{name.upper()}" for name in ("add", "multiply")},
}

_OF_ANY = {
    "cast": "a",
    "minimum": "a < b || a != a ? a : b",
    "maximum": "a > b || a != a ? a : b",
    "equal": "a == b",
    "less": "a < b",
    "less_equal": "a <= b",
}
_OF_FLOATS = {
    **_OF_ANY,
    **{"add": "a + b", "subtract": "a - b", "multiply": "a * b", "negative": "-a"},
    **dict.fromkeys(("divide", "divide_exact"), "a / b"),
    "absolute": "a < 0 ? -a : a",
    "rint": "agpu_rint(a)",
    "floor": "agpu_rint(a) - (agpu_rint(a) > a)",
    "is_nan": "a != a",
    "normal_cdf": "erfc(-a / sqrt(2)) / 2",
    **{x: f"{x}(a)" for x in ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf")},
    **{"power": "pow(a, b)", "fmod": "fmod(a, b)", "atan2": "atan2(a, b)"},
}
# `x` and `y` are the operands without a sign, whose arithmetic may wrap around.
_OF_INTEGERS = {
    **_OF_ANY,
    "minimum": "a < b ? a : b",
    "maximum": "a > b ? a : b",
    **{"add": "x + y", "subtract": "x - y", "multiply": "x * y", "negative": "0 - x"},
    **{"bitwise_and": "x & y", "bitwise_or": "x | y", "bitwise_xor": "x ^ y", "invert": "~x"},
    "absolute": "a < 0 ? 0 - x : x",
    "divide": "b == 0 || b == -1 ? x * y : (uint64_t)(a / b)",
    "fmod": "b == 0 || b == -1 ? 0 : a % b",
    "shift_left": "y < 64 ? x << y : 0",
    "shift_right": "a >> (y < 64 ? y : 63)",
    "power": "agpu_power(a, b)",
}


def _type(dtype: DType) -> str:
    if dtype in dtypes.FLOATS:
        return "double" if dtype == dtypes.float64 else "float"
    return "bool" if dtype == dtypes.bool_ else f"{dtype.name}_t"


def _scalar_function(name: str, number: int) -> str:
    """As `ops.scalars.scalar_function` has it."""
    operation, *types = name.split()
    source, result = map(np.dtype, types)
    if source in dtypes.FLOATS:
        own, code = _type(source), _OF_FLOATS.get(operation)
        start = f"{own} a = ({own})agpu_real(first), b = ({own})agpu_real(second);"
        is_whole = result in dtypes.INTEGERS
        code = code and (f"agpu_truncate({code})" if is_whole else code)
    else:
        own, code = _type(source), _OF_INTEGERS.get(operation)
        start = f"int64_t a = ({own})first, b = ({own})second;"
        start += "\n    uint64_t x = (uint64_t)a, y = (uint64_t)b;\n    (void)x, (void)y;"
        code = "!a" if (operation, source) == ("invert", dtypes.bool_) else code
    if code is None:
        raise UnsupportedError(f"an export cannot compute sizes with {operation} of {source}")
    value = f"({code}) != 0" if result == dtypes.bool_ else f"({_type(result)})({code})"
    value = f"agpu_bits({value})" if result in dtypes.FLOATS else f"(int64_t)({value})"
    head = f"static int64_t scalar_{number}(int64_t first, int64_t second)"
    return f"{head} {{\n    {start}\n    (void)b;\n    return {value};\n}}"


def _holding_bits(expressions: Expressions) -> set[Place]:
    """The places on the way to a float, whose bits must wrap around where a size would saturate."""
    places: set[Place] = set()
    for name, a, b, result in reversed(expressions.steps):
        takes_floats = name not in OPERATIONS and np.dtype(name.split()[1]) in dtypes.FLOATS
        if takes_floats or (result in places and name in ("add", "multiply")):
            places |= {a, b}
    return places


class SizePrinter:
    def __init__(self, source: Source) -> None:
        self._source, self._functions = source, dict[str, int]()
        self.most_places = 0

    def _operation(self, name: str, wraps: bool) -> int:
        known = [*OPERATIONS]
        if name in OPERATIONS:
            return known.index(
                f"wrapping {name}" if wraps and name in ("add", "multiply") else name
            )
        if name not in self._functions:
            self._source.definitions.append(_scalar_function(name, len(self._functions)))
            self._functions[name] = len(self._functions)
        return len(known) + self._functions[name]

    def functions(self) -> str:
        names = (f"scalar_{number}" for number in self._functions.values())
        return self._source.array("agpu_scalar_pointer", names)[1]

    def sizes(
        self, expressions: Expressions, symbols: Mapping[str, int], tests: Sequence[Place] = ()
    ) -> tuple[Any, dict[Place, int]]:
        """An agpu_sizes, and the place that each of the module's has there."""
        places = {place: symbols[name] for name, place in expressions.symbols.items()}
        computed, bits = [step[-1] for step in expressions.steps], _holding_bits(expressions)
        fixed = sorted(set(range(len(expressions.numbers))).difference(places, computed))
        places |= {place: number for number, place in enumerate(fixed + computed, len(symbols))}
        self.most_places = max(self.most_places, len(symbols) + len(fixed) + len(computed))

        def number(place: Place) -> int:
            given = expressions.numbers[place]
            return (
                (given + 2**63) % 2**64 - 2**63
                if place in bits
                else min(max(given, -(2**63)), 2**63 - 1)
            )

        steps = (
            x
            for name, a, b, result in expressions.steps
            for x in (self._operation(name, result in bits), places[a], places[b])
        )
        source = self._source
        return (
            source.numbers(map(number, fixed)),
            source.indices(steps),
            source.indices(places[x] for x in tests),
        ), places
