"""How PyTorch's operators are spelled in `anygpu.ops`, for eager calls and compiled graphs alike.

A lowering takes the arguments of the operator's schema, with values of a graph for its tensors. It
raises UnsupportedError for a case that it cannot take. Its results are cast to the types that
PyTorch expects, and its in-place form follows from it. Under `torch.compile` any size may be
symbolic.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from anygpu.ir.graph import Value
from anygpu.torch import schemas
from anygpu.torch.dtypes import ours
from anygpu.torch.schemas import Operator
from anygpu.torch.tracing.trace import CallTrace, Number

F = TypeVar("F", bound=Callable[..., Any])

aten, prims = torch.ops.aten, torch.ops.prims
_OPTIONS = ("dtype", "layout", "device", "pin_memory", "memory_format", "requires_grad")


@dataclass(frozen=True)
class OpLowering:
    function: Callable[..., Any]
    # The arguments whose numbers arrive as `Number`s, so that new ones need no new plan.
    varying: Collection[str] | bool = ()
    # The arguments that may be symbolic sizes, though the schema does not call them SymInt.
    sizes: Collection[str] = ()
    # If not, PyTorch's own kernel serves eager calls, as it does for views.
    eager: bool = True
    # It takes the graph and the result's type first, and none of the options of a factory.
    factory: bool = False
    # Takes meta tensors and gives meta tensors for the results, in place of the operator itself.
    results: Callable[..., Any] | None = None
    # Rewrites the positional arguments of an eager call, and may wait for the device.
    prepare: Callable[..., tuple[Any, ...]] | None = None

    def varies(self, name: str) -> bool:
        return self.varying if isinstance(self.varying, bool) else name in self.varying

    def host_tensor(self, number: Number) -> Number | Value:
        """How a CPU tensor with no axes arrives."""
        return number if self.varying else number.to(number.dtype)

    def apply(
        self, trace: CallTrace, dtype: torch.dtype | None, args: list[Any], kwargs: dict[str, Any]
    ) -> Any:
        kwargs = {name: x for name, x in kwargs.items() if name != "generator"}
        if not self.factory:
            return self.function(*args, **kwargs)
        assert dtype is not None
        named = {name: x for name, x in kwargs.items() if name not in _OPTIONS}
        return self.function(trace, ours(dtype), *args, **named)


LOWERINGS: dict[Operator, OpLowering] = {}
COMPOSITES: dict[Operator, Callable[..., Any]] = {}
# Operators whose decompositions in PyTorch give other results than its CPU kernels.
DISTRUSTED: set[Any] = set()


def lowering(*ops: Any, **options: Any) -> Callable[[F], F]:
    """Each of `ops` is an overload, or a packet for all its overloads but those with `out=`."""

    def register(function: F) -> F:
        for op in ops:
            for overload in schemas.functional_overloads(op):
                LOWERINGS[overload] = OpLowering(function, **options)
        return function

    return register


def composite(*ops: Any) -> Callable[[F], F]:
    """Spell an operator in PyTorch's others, on real tensors, so that it may read sizes back.

    It may return NotImplemented, and then the CPU runs the operator.
    """

    def register(function: F) -> F:
        for op in ops:
            COMPOSITES.update(dict.fromkeys(schemas.functional_overloads(op), function))
        return function

    return register
