"""What was assumed about symbolic sizes, so that it can be checked for later inputs."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

from anygpu.errors import InputError
from anygpu.ir import sizes
from anygpu.ir.sizes import Bindings, Expr, Size, Symbol

_SMALLEST_BUCKET = 256
_MOST_STRETCH = 16  # how far beyond their bucket kernels may serve until better ones are ready
_ANY_SIZE = 1024

_RELATIONS: dict[str, Callable[[int], bool]] = {
    "==": lambda difference: difference == 0,
    "!=": lambda difference: difference != 0,
    ">=": lambda difference: difference >= 0,
}


def bucket(size: int) -> tuple[int, int]:
    """The least and the greatest of the sizes that share their kernels with `size`."""
    low, high = 0, _SMALLEST_BUCKET
    while size > high:
        low, high = high + 1, high * 4
    return low, high


def fine_bucket(size: int, bits: int) -> tuple[int, int]:
    """The sizes that round up to the same number with so many significant bits."""
    step = 1 << max((size - 1).bit_length() - bits, 0)
    high = -(-size // step) * step
    return high - step + 1, high


@dataclass(frozen=True)
class Condition:
    """`difference <relation> 0`."""

    difference: Size
    relation: str
    message: str = field(default="", compare=False)

    def __str__(self) -> str:
        return self.message or f"{self.difference} {self.relation} 0 was assumed"


class Guards:
    """Answers questions about sizes from example values, and remembers the answers."""

    def __init__(self, examples: Bindings | None = None, size_bits: int | None = None) -> None:
        self._size_bits = size_bits
        self.examples: dict[Symbol, int] = dict(examples or {})
        self.conditions: dict[Condition, None] = {}
        self.preferences: dict[Condition, None] = {}  # which only speed depends on
        self.violated: Condition | None = None  # the requirement that the examples have failed
        self._evaluated: dict[Expr, int] = {}
        self._is_general = False

    def general(self) -> "Guards":
        """Records into these guards, but chooses kernels the same way for all sizes."""
        general = copy.copy(self)
        general._is_general = True
        return general

    def example(self, size: Size) -> int | None:
        """The example value, which is a hint: nothing that must be right may rest on it."""
        try:
            return sizes.evaluate(size, self.examples, self._evaluated)
        except KeyError:
            return None

    def equal(self, a: Size, b: Size) -> bool:
        """Whether `a == b`. Without examples, sizes that differ in form count as different."""
        difference = self.example(a - b)
        if difference is None:
            return False
        self._record(Condition(a - b, "!=" if difference else "=="))
        return difference == 0

    def at_most(self, a: Size, b: Size) -> bool:
        """Whether `a <= b`. Without examples, it is assumed."""
        difference = self.example(b - a)
        holds = difference is None or difference >= 0
        self._record(Condition(b - a if holds else a - b - 1, ">="))
        return holds

    def is_few(self, size: Size, most: int) -> bool:
        """Whether to take a kernel for sizes up to `most`, in place of one for any size."""
        return self.at_most(size, most)

    def fix(self, size: Size) -> int:
        """Specialise on the example value of `size`."""
        value = self.example(size)
        if value is None:
            raise InputError(f"a fixed size is needed here, but {size} is symbolic")
        self._record(Condition(size - value, "=="))
        return value

    def roughly(self, size: Size) -> int:
        """The example value, to choose by among kernels that are right for any size."""
        if self._is_general and not isinstance(size, int):
            return _ANY_SIZE
        value = self.example(size)
        assert value is not None, "kernels are chosen only once every size has an example"
        if self._size_bits is not None:
            low, high = fine_bucket(value, self._size_bits)
            self._record(Condition(size - low, ">="))
            self._record(Condition(high - size, ">="))
            return high
        low, high = bucket(value)
        if not isinstance(size, int) and Condition(high - size, ">=") not in self.preferences:
            self.preferences[Condition(size - low, ">=")] = None
            self.preferences[Condition(high - size, ">=")] = None
            self._record(Condition(size - low // _MOST_STRETCH, ">="))
            self._record(Condition(high * _MOST_STRETCH - size, ">="))
        return value

    def require_equal(self, a: Size, b: Size, message: str) -> None:
        self._require(Condition(a - b, "==", message))

    def require_at_most(self, a: Size, b: Size, message: str) -> None:
        self._require(Condition(b - a, ">=", message))

    def _require(self, condition: Condition) -> None:
        difference = self.example(condition.difference)
        if difference is not None and not _RELATIONS[condition.relation](difference):
            self.violated = condition
            values = sorted(
                f"{symbol} = {self.examples[symbol]}"
                for symbol in sizes.symbols_of(condition.difference)
            )
            raise InputError(f"{condition}, with {', '.join(values)}" if values else str(condition))
        self._record(condition)

    def _record(self, condition: Condition) -> None:
        proven = condition.relation == ">=" and sizes.is_nonnegative(condition.difference)
        if not proven and not isinstance(condition.difference, int):
            self.conditions.setdefault(condition)
