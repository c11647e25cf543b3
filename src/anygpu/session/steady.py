"""Repeats a run that was one program, at a cost that does not grow with the carried values."""

from collections.abc import Iterable, Mapping
from typing import Any

from anygpu.ir.evaluator import evaluator
from anygpu.ir.sizes import Symbol
from anygpu.onnx.tasks import Key
from anygpu.runtime import tensor
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.program import Mismatch
from anygpu.runtime.tensor import Tensor
from anygpu.session.caches import Cache
from anygpu.session.report import Log
from anygpu.session.stage import Stage


def is_steady(
    stage: Stage, before: Mapping[Key, Any], after: Mapping[Key, Any], returned: Iterable[Key]
) -> bool:
    """Whether each carried value, by its input, has stayed on the device and kept its form."""
    sources = [stage.inputs[name] for name in stage.carries.values()]
    return (
        isinstance(stage.program, GpuProgram)
        and after.keys() == set(sources)
        and set(returned) <= set(stage.outputs.values())
        and not any(known.key in after for known in stage.known)
        and all(
            isinstance(x, Cache) or (type(x) is Tensor and x.shape == before[key].shape)
            for key, x in after.items()
        )
    )


class Steady:
    """Holds the carried values in tensors that the program takes for granted, like its weights.

    A cache is then only a length. Any other value has two tensors, which take turns as the input
    and the output, so that a run that fails leaves the input as it was.
    """

    def __init__(self, stage: Stage, values: Mapping[Key, Tensor]) -> None:
        program = stage.program
        assert isinstance(program, GpuProgram)
        self._stage = stage
        self._inputs = {name: key for name, key in stage.inputs.items() if key not in values}
        self._caches = {key: x for key, x in values.items() if isinstance(x, Cache)}

        first = {name: values[stage.inputs[name]] for name in stage.carries.values()}
        first = {k: x.whole if isinstance(x, Cache) else x for k, x in first.items()}
        turning = {k: x for k, x in stage.carries.items() if stage.inputs[x] not in self._caches}
        second = first | {
            name: tensor.empty(program._queue, first[name].shape, first[name].dtype)
            for name in turning.values()
        }
        self._tensors = [first, second] if turning else [first]
        self._programs = [
            program.pin(inputs, {name: outputs[source] for name, source in turning.items()})
            for inputs, outputs in zip(self._tensors, reversed(self._tensors), strict=True)
        ]

        self._sizes = {
            size: actual
            for name, x in first.items()
            for size, actual in zip(program._inputs[name].shape, x.shape, strict=True)
            if isinstance(size, Symbol)
        }
        alike = {x.growth.capacity: x for x in self._caches.values()}
        self._capacities = list(alike)
        self._before = [x.growth.before for x in alike.values()]
        self._after = evaluator([x.growth.after for x in alike.values()])
        # The turn and the lengths change together, or not at all.
        self._now = 0, tuple(x.shape[x.growth.axis] for x in alike.values())

    def run(self, data: dict[Key, Any], log: Log) -> None:
        """Add the outputs to `data`. Raises Mismatch, before any work, if this no longer fits."""
        stage, (turn, lengths) = self._stage, self._now
        known = stage.sizes(data) | self._sizes
        for size, length in zip(self._before, lengths, strict=True):
            if length != (known.setdefault(size, length) if isinstance(size, Symbol) else size):
                raise Mismatch("a cache's length was taken to be another")
        inputs = {name: data[key] for name, key in self._inputs.items()}
        outcome = self._programs[turn].execute(inputs, {}, (), known)
        stage.pass_on(outcome, data, log)
        self._now = (turn + 1) % len(self._programs), self._after(outcome.bindings)

    def values(self, keys: Mapping[str, Key]) -> dict[str, Tensor]:
        turn, lengths = self._now
        values = {self._stage.inputs[name]: x for name, x in self._tensors[turn].items()}
        for key, cache in self._caches.items():
            length = lengths[self._capacities.index(cache.growth.capacity)]
            values[key] = Cache(cache.whole, cache.growth, length)
        return {name: values[key] for name, key in keys.items()}
