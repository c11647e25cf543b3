"""Brings a function's weights from their files to the device, and packs them there."""

from collections.abc import Callable
from typing import Any

import numpy as np

from anygpu.backends.base import ALIGNMENT, Buffer, Memory, Refusal, Span
from anygpu.errors import UnsupportedError
from anygpu.module.function import Files, Function, Weight
from anygpu.runtime.encoding import Invocation
from anygpu.runtime.fence import FailedCheck
from anygpu.runtime.plan import BoundPlan, LoadedPlan
from anygpu.runtime.queue import Queue
from anygpu.runtime.submission import Submission
from anygpu.runtime.upload import Upload


def _packers(queue: Queue, functions: dict[str, Function]) -> dict[str, BoundPlan]:
    shaders = [*{x: None for each in functions.values() for x in each.plans[0].shaders.items}]
    pipelines = dict(zip(shaders, queue.backend.pipelines(shaders), strict=True))
    for refusal in (x for x in pipelines.values() if isinstance(x, Refusal)):
        raise UnsupportedError(
            f"the driver has failed to build a kernel for weights: {refusal.reason}"
        )
    return {
        name: BoundPlan(
            LoadedPlan(queue.backend, x.plans[0], pipelines, load_weights(queue, x)), {}
        )
        for name, x in functions.items()
    }


class _Packing:
    """Runs each packer right after the chunk that brings the last of its sources."""

    def __init__(self, queue: Queue, files: Files, packers: dict[str, BoundPlan]) -> None:
        self._backend, self._files, self._packers = queue.backend, files, packers
        self._waiting: list[Invocation] = []
        self.submissions: list[Submission] = []

    def add(self, upload: Upload, weight: Weight, target: Span) -> None:
        plan, offsets = self._packers[f"{weight.packer}"], [0]
        for extent in weight.sources:
            offsets.append(offsets[-1] + -(-extent.size // ALIGNMENT) * ALIGNMENT)
        buffer = self._backend.allocate(offsets[-1] + plan.scratch, Memory.DEVICE)
        spans = [Span(buffer, at, x.size) for at, x in zip(offsets, weight.sources, strict=False)]
        for extent, span in zip(weight.sources, spans, strict=True):
            upload.add(self._files.read(extent), span)
        scratch = Span(buffer, offsets[-1], plan.scratch)
        self._waiting.append(Invocation(plan, dict(enumerate([*spans, target])), scratch))

    def submit(self) -> None:
        if self._waiting:
            submission, recording = Submission.of(self._backend, self._waiting)
            self._backend.submit(recording)
            self.submissions.append(submission)
            self._waiting = []


def load_weights(
    queue: Queue,
    function: Function,
    files: Files | None = None,
    computed: Callable[[str], Any] | None = None,
) -> dict[str, Buffer]:
    """Equal weights share memory, also between programs. `computed` gives what no file has."""
    found = {key: x for key in function.weights if (x := queue.weights.get(key)) is not None}
    missing = {key: x for key, x in function.weights.items() if key not in found}
    if not missing:
        return found
    needed = {x.packer: function.packers[x.packer] for x in missing.values() if x.packer}
    packing = _Packing(queue, files, _packers(queue, needed)) if files and needed else None
    # All at once, so that the sources of packers leave no holes between them.
    fresh = {key: queue.filled_by_host(x.size) for key, x in missing.items()}

    total = sum(sum([x.size for x in each.sources]) or each.size for each in missing.values())
    upload = Upload(queue.backend, total, packing.submit if packing else None)
    for key, weight in missing.items():
        target = Span(fresh[key], 0, weight.size)
        if packing and weight.packer:
            packing.add(upload, weight, target)
        elif files and weight.sources:
            upload.add(files.read(weight.sources[0]), target)
        elif weight.table is not None:
            upload.add(np.frombuffer(weight.table, np.uint8), target)
        else:
            assert computed is not None
            upload.add(computed(key), target)
    upload.finish()
    for failure in filter(None, (x.take_failure() for x in packing.submissions) if packing else ()):
        raise FailedCheck(failure)
    queue.weights.update(fresh)  # only now may another thread rely on them
    return found | fresh
