"""What every compiled graph does with its arguments, and the program that runs on NumPy."""

import abc
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from anygpu.backends.base import Shader, stores_singly
from anygpu.compiler.plan import DispatchInfo
from anygpu.errors import DeviceLostError, InputError, UnsupportedError
from anygpu.ir import sizes
from anygpu.ir.dtypes import Array, native
from anygpu.ir.graph import Graph, Value
from anygpu.ir.interpret import interpret
from anygpu.ir.sizes import Bindings, Symbol
from anygpu.runtime.queue import Queue
from anygpu.runtime.tensor import HostBuffer, Tensor, layout

Data = Array | Tensor


class Outcome(NamedTuple):
    outputs: dict[str, Data]
    dispatches: tuple[DispatchInfo, ...] = ()
    shaders: frozenset[Shader] = frozenset()
    bindings: Bindings = MappingProxyType({})


class Mismatch(InputError):
    """The inputs are not what the graph was built for."""


def _overlapping(tensors: Sequence[Tensor]) -> set[int]:
    """The ids of those that share memory with another in the list."""
    found: set[int] = set()
    if len({id(x._buffer) for x in tensors}) == len(tensors):
        return found
    ranges = ((id(x._buffer), *x._range()[1:], id(x)) for x in tensors)
    end, furthest = (0, 0), 0
    for buffer, start, size, tensor in sorted(ranges):
        if size and (buffer, start) < end:
            found |= {tensor, furthest}
        if (buffer, start + size) > end:
            end, furthest = (buffer, start + size), tensor
    return found


def _can_store(queue: Queue | None, itemsize: int) -> bool:
    """Without narrow stores, kernels use atomics, which need not work across the bus."""
    if queue is None or queue.backend.info.kind in ("integrated", "software"):
        return True
    return stores_singly(queue.backend.capabilities, itemsize)


class Program(abc.ABC):
    """A compiled graph. It never changes, and any number of threads may run it at once."""

    persistent_size: int = 0
    """The bytes of device memory that hold its constants. Programs share equal constants."""

    def __init__(
        self,
        queue: Queue | None,
        graph: Graph,
        outputs: Mapping[str, Value],
        aliases: Mapping[str, str],
    ) -> None:
        for name, value in outputs.items():
            if not isinstance(value, Value) or value.graph is not graph:
                raise InputError(f"output {name!r} is not a value of this graph")
        overwrites = Counter(aliases.values())
        for name, source in aliases.items():
            if name not in outputs or source not in graph.inputs:
                raise InputError(f"the alias {name!r}: {source!r} must name an output and an input")
            y, x = outputs[name], graph.inputs[source]
            if (y.dtype, y.shape) != (x.dtype, x.shape) or overwrites[source] > 1:
                raise InputError(
                    f"output {name!r} {y} cannot take the place of input {source!r} {x}"
                )
        self._queue = queue
        self._inputs = dict(graph.inputs)
        self._outputs = {name: (value.dtype, value.shape) for name, value in outputs.items()}
        self._aliases = dict(aliases)
        self._conditions = dict(graph.guards.conditions)
        self._first_broken = graph.guards.checker()

    def __call__(self, /, **inputs: Any) -> dict[str, Data]:
        """Run once. The outputs are NumPy arrays, but one that aliases an input is that tensor."""
        return self.run(inputs)

    def run(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Tensor] | None = None
    ) -> dict[str, Data]:
        """Run once, on arrays or tensors. `outputs` are tensors to write to, in place of arrays."""
        given = {k: x if isinstance(x, Tensor) else native(x) for k, x in inputs.items()}
        return self.execute(given, outputs or {}, (), {}).outputs

    def output_shapes(
        self, inputs: Mapping[str, Sequence[int] | Tensor]
    ) -> dict[str, tuple[int, ...]]:
        """The shape of each output, for inputs that are given as shapes or tensors."""
        bindings = self._bind(self._stand_ins(inputs), {}, {})
        return {name: self._output_shape(name, bindings) for name in self._outputs}

    def scratch_size(
        self,
        inputs: Mapping[str, Sequence[int] | Tensor],
        outputs: Mapping[str, Tensor] | None = None,
    ) -> int:
        """The bytes of scratch that a run needs. Strides can change it, so pass such tensors."""
        return self._scratch_size(self._stand_ins(inputs), outputs or {})

    def _scratch_size(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> int:
        self._bind(inputs, outputs, {})
        return 0

    def _stand_ins(self, inputs: Mapping[str, Sequence[int] | Tensor]) -> dict[str, Tensor]:
        self._check_names(inputs)
        return {
            name: x
            if isinstance(x, Tensor)
            else Tensor(None, HostBuffer(0), "device", self._inputs[name].dtype, *layout(x, None))
            for name, x in inputs.items()
        }

    def time(self, inputs: Mapping[str, Any], repeats: int = 10) -> float:
        """The seconds that one run keeps the device busy, transfers left out."""
        raise UnsupportedError("only a GPU has timestamps")

    @abc.abstractmethod
    def execute(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Tensor],
        kept: Collection[str],
        known: Bindings,
    ) -> Outcome:
        """For front ends: `kept` outputs stay on the device, and `known` binds further symbols."""

    def _check_names(self, inputs: Mapping[str, object]) -> None:
        if inputs.keys() != self._inputs.keys():
            raise Mismatch(f"expected the inputs {list(self._inputs)}, but got {list(inputs)}")

    def _bind(
        self, inputs: Mapping[str, Data], outputs: Mapping[str, Tensor], known: Bindings
    ) -> dict[Symbol, int]:
        """The values of the symbols. Raises Mismatch for inputs that the graph cannot take."""
        self._check_names(inputs)
        bindings = dict(known)
        for name, value in self._inputs.items():
            data = inputs[name]
            if data.dtype != value.dtype:
                raise Mismatch(f"input {name!r} must be {value.dtype}, but is {data.dtype}")
            fits = len(data.shape) == value.rank and all(
                actual == (bindings.setdefault(size, actual) if isinstance(size, Symbol) else size)
                for size, actual in zip(value.shape, data.shape, strict=True)
            )
            if not fits:
                expected = [f"{n}={bindings[n]}" if n in bindings else str(n) for n in value.shape]
                raise Mismatch(
                    f"input {name!r} must have shape [{', '.join(expected)}], "
                    f"but has {list(data.shape)}"
                )
        if broken := self._first_broken(bindings):
            values = ", ".join(f"{symbol} = {value}" for symbol, value in bindings.items())
            raise Mismatch(f"{broken}, with {values}")

        for name, source in self._aliases.items():
            if not isinstance(inputs[source], Tensor) or name in outputs:
                raise InputError(
                    f"output {name!r} overwrites input {source!r}, which must be a Tensor"
                )
        for name, target in outputs.items():
            if name not in self._outputs:
                raise InputError(
                    f"there is no output {name!r}; the outputs are {list(self._outputs)}"
                )
            dtype, shape = self._outputs[name][0], self._output_shape(name, bindings)
            if not isinstance(target, Tensor) or (target.dtype, target.shape) != (dtype, shape):
                raise InputError(
                    f"output {name!r} needs a Tensor of {dtype}{list(shape)}, not {target!r}"
                )
        return bindings

    def _check_tensors(self, inputs: Mapping[str, Data], outputs: Mapping[str, Tensor]) -> None:
        tensors = [(k, x) for k, x in (*inputs.items(), *outputs.items()) if isinstance(x, Tensor)]
        for name, data in tensors:
            if data._queue is not self._queue:
                if data._is_lost:
                    raise DeviceLostError(f"the tensor for {name!r} is on a device that was lost")
                raise InputError(f"the tensor for {name!r} belongs to another device")
        written = [
            *outputs.items(),
            *((source, inputs[source]) for source in self._aliases.values()),
        ]
        shared = _overlapping([x for _, x in tensors]) if written else ()
        for name, target in written:
            assert isinstance(target, Tensor)
            if id(target) in shared:
                raise InputError(
                    f"{name!r} is written, so it cannot share memory with another argument"
                )
            if target._repeats_elements():
                raise InputError(
                    f"{name!r} is written, but with strides {target.strides} its elements meet"
                )
            if target.memory != "device" and not _can_store(self._queue, target.dtype.itemsize):
                raise UnsupportedError(
                    f"{name!r}: this device's kernels write {target.dtype} only to device memory"
                )

    def _check_dispatch(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        for name, data in inputs.items():
            if not isinstance(data, Tensor):
                raise InputError(f"input {name!r} must be a Tensor, not {type(data).__name__}")
        self._bind(inputs, outputs, {})
        given = {*outputs, *self._aliases}
        if missing := [name for name in self._outputs if name not in given]:
            raise InputError(f"the outputs {missing} have no tensor")
        self._check_tensors(inputs, outputs)

    def _output_shape(self, name: str, bindings: Bindings) -> tuple[int, ...]:
        return tuple(sizes.evaluate(size, bindings) for size in self._outputs[name][1])


class NumpyProgram(Program):
    """Runs the NumPy definitions, on the CPU device."""

    def __init__(
        self, graph: Graph, outputs: Mapping[str, Value], aliases: Mapping[str, str]
    ) -> None:
        super().__init__(None, graph, outputs, aliases)
        self._values = list(outputs.values())

    def execute(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Tensor],
        kept: Collection[str],
        known: Bindings,
    ) -> Outcome:
        bindings = self._bind(inputs, outputs, known)
        self._check_tensors(inputs, outputs)
        given = {
            self._inputs[k]: x._host().copy() if isinstance(x, Tensor) else x
            for k, x in inputs.items()
        }
        results: dict[str, Data] = {}
        for name, array in zip(
            self._outputs, interpret(self._values, given, bindings), strict=True
        ):
            target = inputs[self._aliases[name]] if name in self._aliases else outputs.get(name)
            if isinstance(target, Tensor):
                target._fill(array)
            results[name] = np.array(array, order="C") if target is None else target
        return Outcome(results)
