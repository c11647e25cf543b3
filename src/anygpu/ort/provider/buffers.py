"""Finds the buffers of shared caches among a run's values, and keeps their mirrors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from anygpu.lru import LruCache
from anygpu.ort.capi import values
from anygpu.ort.capi.values import TensorRef
from anygpu.ort.provider import memory, whole_run
from anygpu.ort.provider.caches import AXIS, Lengths, Mirror, SharedCaches, Step
from anygpu.ort.provider.whole_run import Patch, WholeRun
from anygpu.session.state import State

_MOST_MIRRORS = 8  # of the host's buffers, whose end we do not learn of


def _rows_of(step: Step) -> tuple[slice, ...]:
    return slice(None), slice(None), slice(step.start, step.start + step.rows[0].shape[AXIS])


def _has_room(buffer: TensorRef, lengths: Lengths) -> bool:
    return len(buffer.shape) == 4 and buffer.shape[AXIS] >= lengths.total


class Buffers:
    """A buffer in our memory changes only through us. One in the host's is uploaded for each run,
    as far as it is in use, unless its owner `is_trusted` to leave it alone.
    """

    def __init__(self, caches: SharedCaches, outputs: Mapping[str, int], is_trusted: bool) -> None:
        self._outputs, self._is_trusted = [outputs[name] for name in caches.pasts], is_trusted
        self._outgrown: int | None = None  # the capacity of the last run, if it was too small
        self.restart(caches)

    def restart(self, caches: SharedCaches) -> None:
        self.caches, self._mirrors = caches, LruCache[Mirror](_MOST_MIRRORS)

    def run(
        self, context: int, found: dict[str, list[int]], read: Callable[[int, int], memory.Data]
    ) -> Step | None:
        """None if the caches are no such buffers, and nothing has been run."""
        pasts = [found.pop(name) for name in self.caches.pasts.values()]
        run, first, step = whole_run.current.run, values.locate(pasts[0][0]), None
        capacity = first.shape[AXIS] if len(first.shape) == 4 and first.nbytes else 0
        outgrown, self._outgrown = self._outgrown, capacity or None
        if capacity and outgrown in (None, capacity):  # or it is a past that grows with each run
            inputs = {name: read(*x) for name, x in found.items()}
            if 0 < (lengths := self.caches.lengths(inputs)).total <= capacity:
                self._outgrown = None
                if run is not None and all(address in run.inputs for _, address in pasts):
                    step = self._on_host(context, run, pasts, inputs, lengths)
                else:
                    step = self._on_device(context, pasts, inputs, lengths)
        if step is None:
            self._mirrors.clear()
        return step

    def _presents(self, context: int, pasts: Sequence[TensorRef]) -> list[list[int]]:
        return values.outputs_of(context, zip(self._outputs, (x.shape for x in pasts), strict=True))

    def _on_host(
        self,
        context: int,
        run: WholeRun,
        pasts: list[list[int]],
        inputs: dict[str, Any],
        lengths: Lengths,
    ) -> Step | None:
        """ONNX Runtime says only after the run where each output is to go."""
        sources = tuple(run.inputs[address][0] for _, address in pasts)
        if not all(_has_room(x, lengths) for x in sources):
            return None
        key = tuple((x.address, x.shape) for x in sources)
        mirror = Mirror(State(self.caches.pasts))
        if self._is_trusted:
            mirror = self._mirrors.get(key) or self._mirrors.put(key, mirror)
        step = self.caches.run(inputs, [x.view for x in sources], lengths, mirror)
        places = self._presents(context, sources)
        rows, forget = _rows_of(step), self._mirrors.clear
        for source, new, (_, address) in zip(sources, step.rows, places, strict=True):
            block = memory.block_of(address)
            run.patches[address] = Patch(source, rows, new, block, forget)
        return step

    def _on_device(
        self, context: int, pasts: list[list[int]], inputs: dict[str, Any], lengths: Lengths
    ) -> Step | None:
        tensors = [values.locate(value) for value, _ in pasts]
        if not all(x.address >= memory.FIRST_ADDRESS and _has_room(x, lengths) for x in tensors):
            return None
        places = self._presents(context, tensors)
        if any(x.address != address for x, (_, address) in zip(tensors, places, strict=True)):
            return None
        parts = [memory.private(x) for x in tensors]
        arrays: list[Any] = [part.data for part in parts]
        mirror = parts[0].attachment
        # Another session may have run on some of them since.
        if not (
            isinstance(mirror, Mirror)
            and mirror.owner is self._mirrors
            and all(part.attachment is mirror for part in parts)
        ):
            mirror = Mirror(State(self.caches.pasts), self._mirrors)
            for part in parts:
                part.attachment = mirror
        step = self.caches.run(inputs, arrays, lengths, mirror)
        rows = _rows_of(step)
        for array, new in zip(arrays, step.rows, strict=True):
            array[rows] = new
        return step
