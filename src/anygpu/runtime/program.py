"""What every compiled graph does with its arguments, and the program that runs on NumPy."""

import abc
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from anygpu.backends.base import Shader, stores_singly
from anygpu.compiler.emit import SymbolNames, signature_of
from anygpu.errors import DeviceLostError, InputError, UnsupportedError
from anygpu.ir.dtypes import Array, native
from anygpu.ir.graph import Graph, Value
from anygpu.ir.interpret import interpret
from anygpu.module.expressions import Bindings, Conditions
from anygpu.module.function import Input, Signature
from anygpu.module.plan import DispatchInfo
from anygpu.runtime.memory.tensor import HostBuffer, Tensor, layout
from anygpu.runtime.queue import Queue

Data = Array | Tensor


class Outcome(NamedTuple):
    outputs: dict[str, Data]
    dispatches: tuple[DispatchInfo, ...] = ()
    shaders: frozenset[Shader] = frozenset()
    bindings: Bindings = MappingProxyType({})


class Mismatch(InputError):
    """The inputs are not what the graph was built for."""


NOTHING: Mapping[str, Any] = MappingProxyType({})


def _check_names(declared: Mapping[str, Input], inputs: Mapping[str, object]) -> None:
    if inputs.keys() != declared.keys():
        raise Mismatch(f"expected the inputs {list(declared)}, but got {list(inputs)}")


def bind_symbols(
    declared: Mapping[str, Input], inputs: Mapping[str, Data], known: Bindings
) -> dict[str, int]:
    """The values of the symbols. Raises Mismatch for inputs of other types or shapes."""
    _check_names(declared, inputs)
    bindings = dict(known)
    for name, expected in declared.items():
        data, shape = inputs[name], expected.shape
        if data.dtype != expected.dtype:
            raise Mismatch(f"input {name!r} must be {expected.dtype}, but is {data.dtype}")
        fits = len(data.shape) == len(shape)
        for size, actual in zip(shape, data.shape if fits else (), strict=False):
            fits = fits and actual == (
                bindings.setdefault(size, actual) if type(size) is str else size
            )
        if not fits:
            sizes = [f"{n}={bindings[n]}" if n in bindings else str(n) for n in shape]
            raise Mismatch(
                f"input {name!r} must have shape [{', '.join(sizes)}], but has {list(data.shape)}"
            )
    return bindings


def checked_sizes(signature: Signature, bindings: Bindings) -> list[int]:
    """The signature's sizes. Raises Mismatch if one of its guards fails."""
    sizes = signature.guards.sizes.evaluate(bindings)
    tests = [*map(sizes.__getitem__, signature.guards.tests)]
    if not all(tests):
        values = ", ".join(f"{k} = {x}" for k, x in bindings.items() if not k.startswith("\0"))
        raise Mismatch(f"{signature.messages[tests.index(0)]}, with {values}")
    return sizes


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

    def __init__(self, queue: Queue | None, signature: Signature) -> None:
        self._queue, self._signature = queue, signature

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
        _, sizes = self._check(self._placeholders(inputs), {}, {})
        return {name: self._output_shape(name, sizes) for name in self._signature.outputs}

    def scratch_size(
        self,
        inputs: Mapping[str, Sequence[int] | Tensor],
        outputs: Mapping[str, Tensor] | None = None,
    ) -> int:
        """The bytes of scratch that a run needs. Strides can change it, so pass such tensors."""
        return self._scratch_size(self._placeholders(inputs), outputs or {})

    def _scratch_size(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> int:
        self._check(inputs, outputs, {})
        return 0

    def _placeholders(self, inputs: Mapping[str, Sequence[int] | Tensor]) -> dict[str, Tensor]:
        _check_names(declared := self._signature.inputs, inputs)
        return {
            name: x
            if isinstance(x, Tensor)
            else Tensor(None, HostBuffer(0), "device", declared[name].dtype, *layout(x, None))
            for name, x in inputs.items()
        }

    def time(self, inputs: Mapping[str, Any], repeats: int = 10) -> float:
        """The seconds that one run keeps the device busy, transfers left out."""
        raise UnsupportedError("only a GPU has timestamps")

    def served(self, bindings: Bindings) -> Sequence[Conditions]:
        """What holds of the sizes that share a plan with these."""
        return ()

    @abc.abstractmethod
    def execute(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Tensor],
        kept: Collection[str],
        known: Bindings,
    ) -> Outcome:
        """For front ends: `kept` outputs stay on the device, and `known` binds further symbols."""

    def _check(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Tensor],
        known: Bindings,
        declared: Mapping[str, Input] | None = None,
    ) -> tuple[dict[str, int], list[int]]:
        """The symbols' values and the signature's sizes. `declared` are the inputs to expect."""
        signature = self._signature
        bindings = bind_symbols(signature.inputs if declared is None else declared, inputs, known)
        sizes = checked_sizes(signature, bindings)
        for name, source in signature.aliases.items() if declared is None else ():
            if not isinstance(inputs[source], Tensor) or name in outputs:
                raise InputError(
                    f"output {name!r} overwrites input {source!r}, which must be a Tensor"
                )
        for name, target in outputs.items():
            if name not in signature.outputs:
                raise InputError(
                    f"there is no output {name!r}; the outputs are {list(signature.outputs)}"
                )
            dtype, shape = signature.outputs[name].dtype, self._output_shape(name, sizes)
            if not isinstance(target, Tensor) or (target.dtype, target.shape) != (dtype, shape):
                raise InputError(
                    f"output {name!r} needs a Tensor of {dtype}{list(shape)}, not {target!r}"
                )
        return bindings, sizes

    def _check_tensors(self, inputs: Mapping[str, Data], outputs: Mapping[str, Tensor]) -> None:
        tensors = [(k, x) for k, x in (*inputs.items(), *outputs.items()) if isinstance(x, Tensor)]
        for name, data in tensors:
            if data._queue is not self._queue:
                if data._is_lost:
                    raise DeviceLostError(f"the tensor for {name!r} is on a device that was lost")
                raise InputError(f"the tensor for {name!r} belongs to another device")
        overwritten = (x for x in self._signature.aliases.values() if x in inputs)
        written = [*outputs.items(), *((source, inputs[source]) for source in overwritten)]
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
        self._check(inputs, outputs, {})
        given = {*outputs, *self._signature.aliases}
        if missing := [name for name in self._signature.outputs if name not in given]:
            raise InputError(f"the outputs {missing} have no tensor")
        self._check_tensors(inputs, outputs)

    def _output_shape(self, name: str, sizes: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(sizes.__getitem__, self._signature.outputs[name].shape))


class NumpyProgram(Program):
    """Runs the NumPy definitions, on the CPU device."""

    def __init__(
        self,
        graph: Graph,
        outputs: Mapping[str, Value],
        aliases: Mapping[str, str],
        names: SymbolNames | None = None,
    ) -> None:
        self._names = names or SymbolNames()
        super().__init__(None, signature_of(graph, outputs, aliases, self._names))
        self._inputs, self._outputs = dict(graph.inputs), dict(outputs)

    def execute(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Tensor],
        kept: Collection[str],
        known: Bindings,
    ) -> Outcome:
        bindings, _ = self._check(inputs, outputs, known)
        self._check_tensors(inputs, outputs)
        given = {
            self._inputs[k]: x._host().copy() if isinstance(x, Tensor) else x
            for k, x in inputs.items()
        }
        arrays = interpret([*self._outputs.values()], given, self._names.resolved(bindings))
        results: dict[str, Data] = {}
        aliases = self._signature.aliases
        for name, array in zip(self._outputs, arrays, strict=True):
            target = inputs[aliases[name]] if name in aliases else outputs.get(name)
            if isinstance(target, Tensor):
                target._fill(array)
            results[name] = np.array(array, order="C") if target is None else target
        return Outcome(results)
