"""`Metacommand`: custom kernels in place of a built-in operation."""

import threading
from collections.abc import Callable, Iterator, Sequence

from anygpu import ops
from anygpu.errors import InputError
from anygpu.ir.graph import Graph, Op, Value, walk
from anygpu.ir.guards import Guards
from anygpu.kernels.custom.call import call_of
from anygpu.kernels.custom.launch import launches
from anygpu.kernels.problem import Problem
from anygpu.kernels.registry import Candidate, Implementation
from anygpu.ops.convolution import CONV
from anygpu.ops.matrix import MATMUL
from anygpu.ops.norms import NORMALIZE, SOFTMAX

# Those whose operands and attributes are part of the public interface.
_OPERATIONS: dict[object, Op] = {
    ops.conv: CONV,
    ops.matmul: MATMUL,
    ops.normalize: NORMALIZE,
    ops.softmax: SOFTMAX,
}

_guards_lock = threading.RLock()


class Metacommand:
    """An implementation of `ops.matmul`, `conv`, `softmax` or `normalize` by custom kernels.

    `function(*operands, **attributes)` returns the operation's result. It is used wherever
    `when(capabilities, *operands, **attributes)` holds, by the programs and sessions that list this
    among their `metacommands`. Before a device first uses it, it must agree with the portable
    kernels on the values that `sample(graph)` returns, for random inputs.
    """

    def __init__(
        self,
        operation: Callable[..., Value],
        function: Callable[..., Value],
        *,
        when: Callable[..., bool],
        sample: Callable[[Graph], Value | Sequence[Value]],
        name: str | None = None,
    ) -> None:
        if operation not in _OPERATIONS:
            names = ", ".join(f"ops.{op}" for op in _OPERATIONS.values())
            raise InputError(f"a meta-command implements one of {names}, but got {operation!r}")
        self._op, self._function, self._when = _OPERATIONS[operation], function, when
        self.name: str = name or str(getattr(function, "__name__", "metacommand"))

        def samples(graph: Graph) -> list[Value]:
            values = sample(graph)
            return [values] if isinstance(values, Value) else list(values)

        self._implementation = Implementation(self.name, self._offer, 0, True, samples, custom=True)

    def __repr__(self) -> str:
        return f"<Metacommand {self.name} for {self._op}>"

    def _offer(self, problem: Problem) -> Iterator[Candidate]:
        anchor, device = problem.anchor, problem.capabilities
        if anchor.op is not self._op or not self._when(device, *anchor.inputs, **anchor.attrs):
            return
        # The program's guards are settled, so what the function assumes must guard this plan.
        graph = anchor.graph
        with _guards_lock, graph.origin(anchor.origin):
            settled, graph.guards = graph.guards, problem.guards
            try:
                result = self._function(*anchor.inputs, **anchor.attrs)
            finally:
                graph.guards = settled
        if not isinstance(result, Value) or not _is_like(result, anchor, problem.guards):
            raise InputError(f"{self} must return {anchor}, but returns {result!r}")

        inside = [x for x in walk([result], anchor.inputs.__contains__) if x not in anchor.inputs]
        calls = list(filter(None, map(call_of, inside)))
        if not any(call.obstacle(device) for call in calls):
            variant = "+".join(dict.fromkeys(call.name for call in calls))
            yield Candidate(variant, lambda: launches(problem, result))


def _is_like(a: Value, b: Value, guards: Guards) -> bool:
    return (a.dtype, a.rank) == (b.dtype, b.rank) and all(map(guards.equal, a.shape, b.shape))
