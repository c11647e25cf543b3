"""A program at fixed sizes and strides, ready to run on memory at any address."""

import itertools
from collections.abc import Mapping, Sequence

from anygpu.backends.base import Span
from anygpu.compiler.plan import Area
from anygpu.ir.dtypes import Array
from anygpu.ir.sizes import Bindings, Symbol
from anygpu.runtime.executable import STATUS
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.replay import Levels, Work
from anygpu.runtime.tensor import Tensor

_BYTES_A_DISPATCH = 16 << 20  # a GPU moves these in about the time that the host takes to add one
_serials = itertools.count()


class Job:
    """`inputs` and `outputs` give only layouts. `variables` are symbols that decide no size.

    A run supplies a span for each input and then each output, and an int32 for each variable.
    """

    def __init__(
        self,
        program: GpuProgram,
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, Tensor],
        known: Bindings,
        variables: Sequence[Symbol],
    ) -> None:
        self._program = program  # which owns the constants
        self._call = program._prepare(
            inputs, outputs, (), {**known, **dict.fromkeys(variables, 0)}
        ).call
        executable = self._call.executable
        self._keys = [(Area.INPUT, x) for x in inputs] + [(Area.OUTPUT, x) for x in outputs]
        self.targets, self.sources = executable.words_of(self._keys, variables)
        self.arguments = len(self._keys) + len(variables)
        self.parameter_bytes, self.scratch = executable.parameter_bytes, self._call.numbers.scratch
        self.dispatches = executable.dispatches
        self.extents = [x._span().size for x in (*inputs.values(), *outputs.values())]
        self.weight = len(self.dispatches) + sum(self.extents) // _BYTES_A_DISPATCH
        self.serial = next(_serials)

    def work(self, spans: Sequence[Span], scratch: Span) -> Work:
        """A run that follows all others on `scratch`, since a replay may be on other memory."""
        executable, numbers, fixed = self._call.executable, self._call.numbers, self._call.fixed
        placed = dict(zip(self._keys, spans, strict=True))

        def encode(parameters: Span, status: Span) -> tuple[Levels, Array]:
            table = executable.table(numbers, fixed, scratch, placed | {STATUS: status})
            return executable.levels(numbers, table, parameters), executable.parameters(table)

        return Work((), [scratch], encode, self.parameter_bytes, self._program._failure(executable))
