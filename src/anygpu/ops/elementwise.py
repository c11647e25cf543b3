"""Arithmetic, comparisons and casts. Operands broadcast, and Python numbers adopt their type."""

import inspect
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from anygpu.errors import InputError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import ALL, FLOATS, INTEGERS, NUMBERS, Array, DType
from anygpu.ir.graph import OPERATORS, Graph, Kind, Op, Operand, Value
from anygpu.ir.sizes import Expr
from anygpu.ops import creation, views
from anygpu.ops._checks import common_type

_BITS = INTEGERS | {dtypes.bool_}
_OPERANDS = {1: ("x",), 2: ("a", "b")}


def apply(op: Op, dtype: DType, operands: list[Value], /, **attrs: Any) -> Value:
    """A pointwise node. It is computed on its operands before any broadcast that they share."""
    first = operands[0]
    if all(x.shape == first.shape and x.op is not views.BROADCAST for x in operands):
        return first.graph.add(op, operands, dtype, first.shape, **attrs)
    shape = views.broadcast_shape(operands[0], *(x.shape for x in operands[1:]))
    compact = [views.unbroadcast(views.broadcast_to(x, shape)) for x in operands]
    own = tuple(
        size if any(x.shape[axis] != 1 for x in compact) else 1 for axis, size in enumerate(shape)
    )
    inputs = [views.broadcast_to(x, own) for x in compact]
    return views.broadcast_to(operands[0].graph.add(op, inputs, dtype, own, **attrs), shape)


def as_value(graph: Graph, operand: Operand, dtype: DType) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, Expr):
        message = f"the size {operand} is not a value of {dtype}"
        if dtype in dtypes.UNSIGNED or (dtype not in FLOATS and dtype.itemsize < 4):
            graph.guards.require_at_most(int(dtypes.lowest(dtype)), operand, message)
            graph.guards.require_at_most(operand, int(dtypes.highest(dtype)), message)
        return graph.size_tensor([operand], (), dtype)
    if isinstance(operand, np.generic):
        operand = operand.item()
    if not isinstance(operand, int | float):
        raise InputError(
            f"expected a value of a graph or a number, but got {type(operand).__name__}"
        )
    return creation.scalar(graph, operand, dtype)


def _as_values(name: str, operands: tuple[Operand, ...]) -> list[Value]:
    like = next((x for x in operands if isinstance(x, Value)), None)
    if like is None:
        raise InputError(f"{name} needs at least one operand that is a value of a graph")
    return [as_value(like.graph, x, like.dtype) for x in operands]


def arity_of(numpy: Callable[..., Any]) -> int:
    return numpy.nin if isinstance(numpy, np.ufunc) else numpy.__code__.co_argcount


class Pointwise:
    """A primitive whose operands have one type. Calling it adds it to their graph."""

    def __init__(
        self,
        name: str,
        numpy: Callable[..., Any],
        types: Collection[DType],
        result: DType | None = None,
        *,
        doc: str | None = None,
    ) -> None:
        self.op = Op(name, Kind.POINTWISE, numpy)
        self._types = types
        self._result = result
        arity = arity_of(numpy)
        self.__name__, self.__doc__ = name, doc
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(x, inspect.Parameter.POSITIONAL_ONLY) for x in _OPERANDS[arity]]
        )

    def __call__(self, *operands: Operand) -> Value:
        if len(operands) != len(self.__signature__.parameters):
            raise TypeError(f"{self.__name__}{self.__signature__} got {len(operands)} operands")
        values = _as_values(self.op.name, operands)
        dtype = common_type(self.op.name, values, self._types)
        return apply(self.op, dtype if self._result is None else self._result, values)


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype in FLOATS else (a - np.fmod(a, b)) // b


def _power(a: Array, b: Array) -> Any:
    if a.dtype in FLOATS:
        return np.power(a, b)
    reciprocal = np.where(np.abs(a) == 1, np.power(a, b & 1), 0)
    return np.where(b < 0, reciprocal, np.power(a, np.maximum(b, 0)))


def _exact(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.asarray(np.frompyfunc(function, 1, 1)(x), np.float64)


add = Pointwise("add", np.add, NUMBERS)
subtract = Pointwise("subtract", np.subtract, NUMBERS)
multiply = Pointwise("multiply", np.multiply, NUMBERS)
divide = Pointwise("divide", _divide, NUMBERS, doc="Integers round towards zero.")
divide_exact = Pointwise("divide_exact", np.divide, FLOATS)  # correctly rounded, and slower
fmod = Pointwise("fmod", np.fmod, NUMBERS, doc="The remainder that has the sign of the dividend.")
_general_power = Pointwise("power", _power, NUMBERS)
minimum = Pointwise("minimum", np.minimum, ALL)
maximum = Pointwise("maximum", np.maximum, ALL)
negative = Pointwise("negative", np.negative, NUMBERS)
absolute = Pointwise("absolute", np.abs, NUMBERS)

floor = Pointwise("floor", np.floor, FLOATS)
rint = Pointwise(
    "rint", np.rint, FLOATS, doc="Round to the nearest integer. Halves go to the even one."
)
sqrt = Pointwise("sqrt", np.sqrt, FLOATS)
exp = Pointwise("exp", np.exp, FLOATS)
expm1 = Pointwise("expm1", np.expm1, FLOATS)
log = Pointwise("log", np.log, FLOATS)
log1p = Pointwise("log1p", np.log1p, FLOATS)
sin = Pointwise("sin", np.sin, FLOATS)
cos = Pointwise("cos", np.cos, FLOATS)
atan2 = Pointwise("atan2", np.arctan2, FLOATS, doc="The angle of the point (x=b, y=a).")
tanh = Pointwise("tanh", np.tanh, FLOATS)
erf = Pointwise("erf", _exact(math.erf), FLOATS)
normal_cdf = Pointwise("normal_cdf", _exact(lambda x: math.erfc(-x / math.sqrt(2)) / 2), FLOATS)

equal = Pointwise("equal", np.equal, ALL, dtypes.bool_)
less = Pointwise("less", np.less, NUMBERS, dtypes.bool_)
less_equal = Pointwise("less_equal", np.less_equal, NUMBERS, dtypes.bool_)
is_nan = Pointwise("is_nan", np.isnan, FLOATS, dtypes.bool_)

bitwise_and = Pointwise("bitwise_and", np.bitwise_and, _BITS)
bitwise_or = Pointwise("bitwise_or", np.bitwise_or, _BITS)
bitwise_xor = Pointwise("bitwise_xor", np.bitwise_xor, _BITS)
invert = Pointwise("invert", np.invert, _BITS, doc="Flip every bit, or negate a bool.")
shift_left = Pointwise("shift_left", np.left_shift, INTEGERS)
shift_right = Pointwise("shift_right", np.right_shift, INTEGERS, doc="It keeps the sign.")


def _cast(x: Array, dtype: DType) -> Array:
    if x.dtype in FLOATS and dtype in INTEGERS and dtype.itemsize < 4:
        x = x.astype(np.int32)
    return x.astype(dtype)


POWER = _general_power.op
WHERE = Op("where", Kind.POINTWISE, np.where)
CAST = Op("cast", Kind.POINTWISE, _cast)
BITCAST = Op("bitcast", Kind.POINTWISE, lambda x, source, dtype: x.astype(source).view(dtype))


def where(condition: Value, a: Operand, b: Operand) -> Value:
    """`a` where the bool `condition` holds, else `b`."""
    if condition.dtype != dtypes.bool_:
        raise InputError(f"the condition of where must be bool, but is {condition.dtype}")
    values = _as_values("where", (a, b))
    return apply(WHERE, common_type("where", values, ALL), [condition, *values])


def cast(x: Value, dtype: DTypeLike) -> Value:
    """Convert, always rounding to the new type. Floats become integers by truncation."""
    target = dtypes.as_dtype(dtype)
    return x if target == x.dtype else apply(CAST, target, [x], dtype=target)


def bitcast(x: Value, dtype: DTypeLike) -> Value:
    """The same bits as another type of the same width."""
    target = dtypes.as_dtype(dtype)
    if target.itemsize != x.dtype.itemsize or dtypes.bool_ in (target, x.dtype):
        raise InputError(f"cannot read the bits of {x.dtype} as {target}")
    return x if target == x.dtype else apply(BITCAST, target, [x], source=x.dtype, dtype=target)


def in_floats(function: Callable[[Value], Value], x: Value) -> Value:
    """Apply a function of floats to any numbers. The result has their type."""
    if x.dtype in FLOATS:
        return function(x)
    return cast(function(cast(x, dtypes.float32)), x.dtype)


def constant_number(x: Operand) -> float | None:
    """The number that fills `x`, if it is plainly a constant one."""
    if isinstance(x, Expr):
        return None
    if not isinstance(x, Value):
        return x
    while x.op in (views.BROADCAST, views.RESHAPE, views.TRANSPOSE):
        x = x.inputs[0]
    array = x.attrs.get("array")
    return array.item() if array is not None and array.size == 1 else None


def power(x: Operand, exponent: Operand) -> Value:
    base, power = _as_values("power", (x, exponent))
    number = constant_number(power)
    if number not in (0.5, 1, 2, 3, 4):
        return _general_power(base, power)
    common_type("power", [base, power], NUMBERS)
    base = views.broadcast_to(base, views.broadcast_shape(base, power.shape))
    if number == 0.5:
        return sqrt(base)
    square = base * base
    return {1: base, 2: square, 3: square * base, 4: square * square}[int(number)]


def mod(a: Operand, b: Operand) -> Value:
    """The remainder that has the sign of the divisor, as in Python."""
    a, b = _as_values("mod", (a, b))
    rest = fmod(a, b)
    if a.dtype in dtypes.UNSIGNED:
        return rest
    return where(not_equal(rest, 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def floor_divide(a: Operand, b: Operand) -> Value:
    a, b = _as_values("floor_divide", (a, b))
    return rint((a - mod(a, b)) / b) if a.dtype in FLOATS else (a - mod(a, b)) / b


def greater(a: Operand, b: Operand) -> Value:
    return less(b, a)


def greater_equal(a: Operand, b: Operand) -> Value:
    return less_equal(b, a)


def not_equal(a: Operand, b: Operand) -> Value:
    return ~equal(a, b)


def ceil(x: Value) -> Value:
    return -floor(-x)


def clip(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def sign(x: Value) -> Value:
    if x.dtype in dtypes.UNSIGNED:
        return minimum(x, 1)
    return where(x > 0, 1, where(x < 0, -1, x))


OPERATORS.update(
    add=add,
    subtract=subtract,
    multiply=multiply,
    divide=divide,
    floor_divide=floor_divide,
    mod=mod,
    power=power,
    negative=negative,
    less=less,
    less_equal=less_equal,
    greater=greater,
    greater_equal=greater_equal,
    bitwise_and=bitwise_and,
    bitwise_or=bitwise_or,
    bitwise_xor=bitwise_xor,
    invert=invert,
)
