"""Registers functions of values as lowerings whose operands are promoted to one type."""

from collections.abc import Callable
from typing import Any, TypeVar

from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType
from anygpu.torch.lowerings.operands import as_value, graph_of, promote
from anygpu.torch.lowerings.registry import aten, lowering, prims

F = TypeVar("F", bound=Callable[..., Any])


def numeric(dtype: DType) -> DType:
    """Arithmetic on bools is that on 0 and 1."""
    return dtypes.uint8 if dtype == dtypes.bool_ else dtypes.widened(dtype)


def exact(dtype: DType) -> DType:
    """Numbers round to the tensor's type, and bools stay."""
    return dtype


def pointwise(
    *overloads: Any, types: Callable[[DType], DType] = numeric, operands: int | None = None
) -> Callable[[F], F]:
    """Lower to a function of values that all have one type: `types` of the promoted one.

    Numbers among them may vary without a new plan. If only the first few arguments are `operands`,
    the others arrive as they are.
    """

    def register(function: F) -> F:
        def lower(*args: Any, **kwargs: Any) -> Any:
            graph, given = graph_of(*args), args[:operands]
            dtype = types(promote(*given))

            def convert(x: Any) -> Any:
                return x if x is None or isinstance(x, str) else as_value(graph, x, dtype)

            named = kwargs if operands else {name: convert(x) for name, x in kwargs.items()}
            return function(*map(convert, given), *args[len(given) :], **named)

        lowering(*overloads, varying=operands is None)(lower)
        return function

    return register


def same_names(*names: str) -> list[Any]:
    """PyTorch's decompositions end in primitives that are named as its operators are."""
    return [getattr(space, x) for x in names for space in (aten, prims) if hasattr(space, x)]
