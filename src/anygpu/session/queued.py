"""Runs that are submitted one after the other, and waited for together."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from anygpu.ir.dtypes import Array
from anygpu.module.expressions import Bindings
from anygpu.module.module import Key
from anygpu.runtime.fence import Overflow
from anygpu.runtime.gpu_program import BindGroup, GpuProgram, Pending
from anygpu.runtime.memory.tensor import as_array
from anygpu.runtime.program import NOTHING, Data
from anygpu.session.report import Log

_MOST_QUEUED, _MOST_QUEUED_BYTES = 32, 64 << 20


class Later(NamedTuple):
    """An array of a run that has not been waited for."""

    arrays: dict[str, Array]
    name: str


def arrived(value: Any) -> Any:
    """A result on the host, once its run has been waited for."""
    return value.arrays[value.name] if isinstance(value, Later) else as_array(value)


class Widened(Exception):
    """A run has overflowed, after later ones had been submitted."""


class Queued:
    """Runs in flight. What is `carried` to later ones stays on the device."""

    def __init__(self, carried: Collection[Key]) -> None:
        self.carried = carried
        self._pending: list[tuple[GpuProgram, Pending, dict[str, Array]]] = []
        self._bytes = 0

    def submit(
        self,
        program: GpuProgram,
        inputs: Mapping[str, Data],
        known: Bindings,
        outputs: Mapping[str, Key],
        log: Log,
        group: BindGroup | None = None,
    ) -> tuple[dict[Key, Any], Bindings]:
        if len(self._pending) >= _MOST_QUEUED or self._bytes >= _MOST_QUEUED_BYTES:
            self.wait()
        kept = [name for name, key in outputs.items() if key in self.carried]
        pending = program.submit(inputs, NOTHING, kept, known, group, lends=False)
        arrays: dict[str, Array] = {}
        # The list must not keep each iteration's tensors alive.
        self._pending.append((program, pending._replace(tensors={}), arrays))
        self._bytes += pending.plan.input_bytes + pending.plan.output_bytes
        log.dispatches.append(pending.plan.loaded.infos)
        log.shaders.add(pending.plan.loaded.shaders)
        results = {key: pending.tensors.get(k, Later(arrays, k)) for k, key in outputs.items()}
        return results, pending.plan.bindings

    def wait(self) -> None:
        waiting, self._pending, self._bytes = self._pending, [], 0
        if waiting:
            waiting[-1][1].submission.finish()
        for program, pending, arrays in waiting:
            try:
                arrays |= pending.submission.wait(has_ended=True)
            except Overflow as overflow:
                raise Widened if program.widens(overflow) else overflow from None
            program.retire(pending)
