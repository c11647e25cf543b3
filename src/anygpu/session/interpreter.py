"""Runs a module's tree of blocks, and extends it where no stage's guards hold."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from anygpu import activity
from anygpu.background import Background
from anygpu.compiler.options import Options
from anygpu.images.jobs import Job
from anygpu.module import file
from anygpu.module.module import Block, HostCall, Key, Module, Rename
from anygpu.onnx.conversion import Conversion
from anygpu.onnx.loading import LoadedModel
from anygpu.runtime.device.device import Device
from anygpu.runtime.memory.tensor import Tensor, as_array
from anygpu.runtime.plans import Owner, Stale
from anygpu.runtime.program import Mismatch
from anygpu.session import loops
from anygpu.session.queued import Queued
from anygpu.session.report import Log
from anygpu.session.stages import Context, LoadedStage, Origin, StageSource

if TYPE_CHECKING:
    from anygpu.onnx.registry import Custom
    from anygpu.onnx.stages import BlockImporter

_MOST_BRANCHES = 32  # of one block; beyond that the least recently used is dropped

Data = dict[Key, Any]
Step = Callable[[Data, Log], None]


def _fetch(source: StageSource, key: Key, data: Data) -> Any:
    if key in data:
        return data[key]
    if (literal := source.stage.constants.get(key)) is not None:
        return literal.array()
    with source.context.reading():
        return source.imported().constant(key)


def _on_numpy(source: StageSource, importer: "BlockImporter") -> Callable[[Data], list[Any]]:
    block = Block([*map(importer.frontend.keys.of, importer.results)])
    context = Context(Device("cpu"), Options(), Owner(source.context.owner.files))
    loaded = LoadedBlock(context, block, Origin(None, entry=lambda: importer))
    return lambda data: loaded.run(data, Log("cpu"))


def _step(source: StageSource, number: int) -> Step:
    step, fetch = source.stage.steps[number], functools.partial(_fetch, source)
    if isinstance(step, Rename):
        return lambda data, _: data.update({step.target: fetch(step.source, data)})
    if isinstance(step, HostCall):
        from anygpu.session.cpu.nodes import host_step  # it needs the model, and so ONNX

        return host_step(source.imported(), number, fetch, functools.partial(_on_numpy, source))
    body = LoadedBlock(source.context, step.body, Origin(source, number))
    return functools.partial(loops.run, step, body.run, fetch)


class _Branch(LoadedStage):
    """A stage with what follows it."""

    is_private = False

    @functools.cached_property
    def steps(self) -> list[Step]:
        return [_step(self.source, number) for number in range(len(self.stage.steps))]

    @functools.cached_property
    def rest(self) -> "LoadedBlock":
        assert self.stage.rest is not None
        return LoadedBlock(self._context, self.stage.rest, Origin(self.source))


class LoadedBlock:
    def __init__(self, context: Context, block: Block, origin: Origin) -> None:
        self._context, self._block, self._origin = context, block, origin
        self._branches = [_Branch(StageSource(context, origin, x)) for x in block.stages]

    def run(self, data: Data, log: Log, queued: Queued | None = None) -> list[Any]:
        """The results. Those that the host is sure to read are arrays; others may be tensors."""
        block, results = self, self._block.results
        while True:
            branch = block._start(data, log, queued)
            stage = branch.stage
            log.stage = branch if block is self and not (stage.steps or stage.rest) else None
            if stage.steps:
                for step in branch.steps:
                    with self._context.reading():
                        step(data, log)
                log.stage = None
            if stage.rest is None:
                break
            block, data = branch.rest, {key: data[key] for key in stage.live if key in data}
        values = []
        for key in results:
            values.append(data[key] if key in data else np.array(_fetch(branch.source, key, data)))
        return values

    def _start(self, data: Data, log: Log, queued: Queued | None) -> _Branch:
        """Run the first stage whose guards hold."""
        activity.check()
        tried: list[_Branch] = []
        while True:
            for branch in (branches := self._branches):
                if branch in tried:
                    continue
                try:
                    branch.run(data, log, queued)
                except Mismatch:
                    tried.append(branch)
                    continue
                # Unless that would wait for the compiler.
                if branch is not branches[0] and self._context.lock.acquire(blocking=False):
                    try:
                        self._promote(branch)
                    finally:
                        self._context.lock.release()
                return branch
            with self._context.lock:
                if branches is self._branches:  # or else another thread has imported meanwhile
                    self._promote(branch := self._import(data))
                    break
        self._context.owner.changed()
        branch.run(data, log, queued)
        return branch

    def _promote(self, branch: _Branch) -> None:
        others = [other for other in self._branches if other is not branch]
        self._branches = branches = [branch, *others][:_MOST_BRANCHES]
        self._block.stages = [x.stage for x in branches if not x.is_private]

    def _import(self, data: Data) -> _Branch:
        with self._context.reading():
            imported = self._origin.importer().trace(data, [x.stage for x in self._branches])
        branch = _Branch(StageSource(self._context, self._origin, imported.stage, imported))
        branch.is_private = imported.is_private
        branch.compile()
        return branch


class _Owners:
    """A program writes new memory, but a loop, a branch or a CPU call may pass on what it got."""

    def __init__(self, held: Iterable[Any]) -> None:
        """`held` is what the caller has already."""
        self._taken: dict[int, Any] = {}  # it keeps each alive, or its id could be reused
        for value in held:
            items = value if isinstance(value, list | tuple) else ()
            self._taken |= {id(x): x for x in (value, *items)}

    def own(self, value: Any) -> Any:
        """The value, or a copy on the host if anything else may share its memory."""
        is_taken = id(value) in self._taken
        self._taken[id(value)] = value
        if isinstance(value, list):
            return [self.own(item) for item in value]
        if isinstance(value, np.ndarray) and (is_taken or not value.flags.owndata):
            return np.array(value, order="C")
        if is_taken:
            return value.copy() if isinstance(value, dict) else as_array(value)
        return value


class Settings(NamedTuple):
    """What a session has that does not depend on a device."""

    model: LoadedModel
    options: Options
    fallback: bool
    operators: "Custom"
    uses_onnxruntime: bool  # for a whole model on the CPU


class _Store:
    """Keeps a module in the cache. It has no key if it depends on a user's Python code."""

    def __init__(self, key: str | None) -> None:
        self._key, self._lock = key, threading.Lock()
        self.module = (key and file.load(key, Module)) or Module()
        self.conversions: dict[Conversion, None] = {}
        self.has_changed = False

    def changed(self) -> None:
        self.has_changed = self._key is not None

    def save(self) -> None:
        if self.has_changed and self._key is not None:
            with self._lock:
                self.has_changed = False
                self.module.notes |= {x.name: x.note for x in [*self.conversions] if x.note}
                file.store(self._key, self.module)

    def in_background(self, background: Background, work: Callable[[], None]) -> object:
        def saving() -> None:
            work()
            self.save()

        return background.start(saving)


def _key_of(settings: Settings, device: Device) -> str | None:
    model, options, fallback, operators, _ = settings
    if model.key is None or operators or options.custom or (target := device._identity()) is None:
        return None
    return file.key_of(model.key, model.files.weights_digests, options, fallback, target)


def _importer(
    settings: Settings, device: Device, parts: Sequence[Conversion | None], *rest: Any
) -> "BlockImporter":
    from anygpu.onnx.stages import Frontend, Keys, entry

    model, refuses = settings.model.parsed(), None if settings.fallback else device.info.id
    target = device._obstacle, refuses, settings.options.precision
    return entry(
        model, Frontend(Keys(model), model.opsets, settings.operators, *target), parts, *rest
    )


class Interpreter:
    """Runs a model's module on a GPU, or on the NumPy definitions."""

    def __init__(
        self, settings: Settings, device: Device, background: Background | None = None
    ) -> None:
        self.device, self._settings = device, settings
        self.store = store = _Store(_key_of(settings, device))
        defer = functools.partial(store.in_background, background) if background else None
        self._context = Context(
            device, settings.options, Owner(settings.model.files, store.changed, defer)
        )
        self._blocks: dict[str, LoadedBlock] = {}
        self._entries: dict[Hashable, tuple[LoadedBlock, list[Key]]] = {}

    def _entry(self, job: Job, with_model: bool) -> tuple[LoadedBlock, list[Key]]:
        """A weight that is fed is no longer a constant, so the names of the data count too."""
        parts = [*job.before, *[None] * with_model, *job.after]
        converted = {x.source for x in job.after}
        outputs = self._settings.model.interface.outputs if with_model else ()
        results: list[Key] = [x.name for x in outputs if x.name not in converted]
        results += [key for x in (job.after if with_model else job.before) for key in x.made]
        name = repr(
            (
                sorted(map(repr, job.data)),
                sorted(job.carried.items()),
                [x and x.name for x in parts],
            )
        )
        module = self.store.module
        with self._context.lock:
            for conversion in filter(None, parts):
                conversion.note = conversion.note or module.notes.get(conversion.name)
                self.store.conversions[conversion] = None
            if name not in self._blocks:
                module.entries = {name: Block(results), **module.entries}
                given = self._settings, self.device, parts, results, dict(job.carried)
                origin = Origin(None, entry=functools.cache(functools.partial(_importer, *given)))
                self._blocks[name] = LoadedBlock(self._context, module.entries[name], origin)
            return self._blocks[name], results

    def run(self, job: Job, log: Log, with_model: bool = True) -> Data:
        """The outputs, or what they were converted to."""
        data, carried, before, after = job
        key = (with_model, before, after, *data, None, *carried.items())
        if (entry := self._entries.get(key)) is None:
            entry = self._entries[key] = self._entry(job, with_model)
        try:
            outputs = dict(zip(entry[1], entry[0].run(dict(data), log, log.queued), strict=True))
        except Stale:
            self.store.module, self._blocks, self._entries = Module(), {}, {}
            return self.run(job, log, with_model)
        finally:
            if self.store.has_changed:
                self.store.save()
        if log.stage is not None:
            return outputs
        # A tensor that is carried, or that was asked for in this place, stays where it is.
        owners = _Owners([*data.values(), *log.targets.values()])
        for name, x in outputs.items():
            if not (isinstance(x, Tensor) and (name in carried or x is log.targets.get(name))):
                outputs[name] = owners.own(x)
        return outputs

    def convert(self, conversion: Conversion, data: Mapping[Key, Any], log: Log) -> Data:
        """Run a conversion without the model."""
        keys = [conversion.source] if conversion.source else conversion.inputs.values()
        return self.run(Job({key: data[key] for key in keys}, {}, (conversion,)), log, False)
