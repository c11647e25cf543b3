"""Reads arithmetic regardless of how it was spelled, for the passes that recognise patterns."""

from dataclasses import dataclass, field

from anygpu.ir import dtypes
from anygpu.ir.graph import Op, Value
from anygpu.kernels.problem import PLAIN_VIEWS
from anygpu.ops import elementwise, views
from anygpu.ops.elementwise import constant_number

ADD, SUBTRACT = elementwise.add.op, elementwise.subtract.op
MULTIPLY, DIVIDE = elementwise.multiply.op, elementwise.divide.op

_DEEPEST_PRODUCT = 4


@dataclass
class Factors:
    """`coefficient * prod(above) / prod(below)`, with no broadcast around any factor."""

    coefficient: float = 1.0
    above: list[Value] = field(default_factory=list)
    below: list[Value] = field(default_factory=list)

    def build(self, like: Value) -> Value:
        result = self.above[0]
        for factor in self.above[1:]:
            result = result * factor
        for factor in self.below:
            result = result / factor
        result = result if self.coefficient == 1 else result * self.coefficient
        return views.broadcast_to(result, like.shape)

    def single(self) -> Value | None:
        return self.above[0] if len(self.above) == 1 and not self.below else None


def factors(value: Value) -> Factors:
    result = Factors()

    def visit(x: Value, inverted: bool, depth: int) -> None:
        x, number = views.unbroadcast(x), constant_number(x)
        if number:
            result.coefficient *= 1 / number if inverted else number
        elif x.op in (MULTIPLY, DIVIDE) and x.dtype in dtypes.FLOATS and depth < _DEEPEST_PRODUCT:
            visit(x.inputs[0], inverted, depth + 1)
            visit(x.inputs[1], inverted != (x.op is DIVIDE), depth + 1)
        else:
            (result.below if inverted else result.above).append(x)

    visit(value, False, 0)
    return result


def with_number(value: Value, op: Op) -> tuple[Value, float] | None:
    """`(x, c)` if `value` is the commutative `op` of some x and a constant number c."""
    value = views.unbroadcast(value)
    if value.op is op:
        for x, other in (value.inputs, value.inputs[::-1]):
            if (number := constant_number(other)) is not None:
                return x, number
    return None


def is_widening(value: Value) -> bool:
    """Whether this is a cast between floats that changes no element."""
    return (
        value.op is elementwise.CAST
        and value.inputs[0].dtype in (dtypes.float16, dtypes.bfloat16)
        and value.dtype == dtypes.float32
    )


def with_base(value: Value, base: Value) -> Value:
    """The same chain of plain views on another tensor of the same shape."""
    chain = []
    while value.op in PLAIN_VIEWS:
        chain.append(value)
        value = value.inputs[0]
    for view in reversed(chain):
        base = view.graph.add(view.op, [base], base.dtype, view.shape, **view.attrs)
    return base
