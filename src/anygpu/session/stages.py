"""Runs a module's stage, and calls the front end and the compiler only for what that lacks."""

import contextlib
import random
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from anygpu.compiler.options import Options
from anygpu.module.expressions import Bindings
from anygpu.module.function import Function
from anygpu.module.module import MISPLACED, Appending, Key, Stage
from anygpu.runtime.device.device import Device
from anygpu.runtime.fence import FailedCheck, Overflow
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.memory.tensor import Tensor, as_array
from anygpu.runtime.plans import Owner, Stale
from anygpu.runtime.program import (
    NOTHING,
    Data,
    Mismatch,
    NumpyProgram,
    Outcome,
    Program,
    bind_symbols,
    checked_sizes,
)
from anygpu.session.caches import Cache, Ragged, reserve
from anygpu.session.queued import Queued
from anygpu.session.report import Log

if TYPE_CHECKING:
    from anygpu.compiler.compilation import Compilation
    from anygpu.onnx.stages import BlockImporter, ImportedStage

_seeds = random.Random()  # not the global one, whose stream belongs to the application


@dataclass(frozen=True)
class Context:
    """What the stages of a module share."""

    device: Device
    options: Options
    owner: Owner
    lock: threading.RLock = field(default_factory=threading.RLock)  # guards importing

    def reading(self) -> contextlib.AbstractContextManager[None]:
        return self.owner.files or contextlib.nullcontext()


class Origin(NamedTuple):
    """A block follows a stage, or is the body of one of its steps, or else is an entry."""

    stage: "StageSource | None"
    step: int | None = None
    entry: "Callable[[], BlockImporter] | None" = None

    def importer(self) -> "BlockImporter":
        if self.stage is None:
            assert self.entry is not None
            return self.entry()
        imported = self.stage.imported()
        importer = imported.rest if self.step is None else imported.importers.get(self.step)
        if importer is None:
            raise Stale
        return importer


class StageSource:
    """The front end's side of a stage. For one from the cache, that is traced again when needed."""

    def __init__(
        self,
        context: Context,
        origin: Origin,
        stage: Stage,
        imported: "ImportedStage | None" = None,
    ) -> None:
        self.context, self.stage, self._origin, self._imported = context, stage, origin, imported

    def imported(self) -> "ImportedStage":
        if self._imported is None:
            with self.context.lock, self.context.reading():
                missing, source = [], self
                while source is not None and source._imported is None:  # there may be thousands
                    missing.append(source)
                    source = source._origin.stage  # type: ignore[assignment]
                for source in reversed(missing):
                    source._retrace()
        assert self._imported is not None
        return self._imported

    def _retrace(self) -> None:
        imported = self._origin.importer().retrace(old := self.stage)
        new = imported.stage
        if (new.inputs, new.outputs, new.known) != (old.inputs, old.outputs, old.known):
            raise Stale
        self._imported = imported

    def compile(self, narrow: bool | None = None) -> "tuple[Compilation, Appending | None]":
        """Unless `narrow` is None, caches grow in place; if it is true, they are in float16."""
        context, imported = self.context, self.imported()
        options = replace(context.options, precision=imported.frontend.precision)
        with context.lock, context.reading(), imported.graph_for(narrow) as x:
            given = x.graph, x.outputs, x.aliases, options, context.owner.files, x.names
            compilation = context.device._compilation(*given)
        appending = Appending(compilation.function, x.growths, x.lengths, bool(narrow))
        return compilation, appending if x.growths else None


class Misplaced(Mismatch):
    """A run took rows to be appended that were not. It has changed nothing that is in use."""


class LoadedStage:
    """Its programs are loaded when a run first passes its guards."""

    def __init__(self, source: StageSource) -> None:
        self.source, self.stage, self._context = source, source.stage, source.context
        self.program: Program | None = None  # in which no cache grows in place
        self._growing: tuple[GpuProgram, Appending] | None = None

    def compile(self) -> None:
        """For a stage that has just been imported."""
        if self._context.device.capabilities is None:
            with self.source.imported().graph_for(None) as x:
                self.program = NumpyProgram(x.graph, x.outputs, x.aliases, x.names)
        elif not self.stage.carries:
            self._compile(None)
        else:
            is_narrow = self.source.imported().frontend.precision == "fp16"
            if self._compile(is_narrow).has_outgrown_an_output and is_narrow:
                self._compile(False)

    def _compile(self, narrow: bool | None) -> Function:
        compilation, appending = self.source.compile(narrow)
        program = self._context.device._program(compilation, self._context.owner)
        if appending is None:
            self.program, self.stage.function = program, compilation.function
        else:
            self._growing, self.stage.appending = (program, appending), appending
        self._context.owner.changed()
        return compilation.function

    def _load(self, function: Function, narrow: bool | None) -> GpuProgram:
        queue, source = self._context.device._queue, self.source
        assert queue is not None
        return GpuProgram(queue, function, lambda: source.compile(narrow)[0], self._context.owner)

    def _plain(self) -> Program:
        with self._context.lock:
            if self.program is None and self.stage.function is not None:
                self.program = self._load(self.stage.function, None)
            elif self.program is None:
                self._compile(None)
        assert self.program is not None
        return self.program

    def growing(self) -> tuple[GpuProgram, Appending]:
        if self._growing is None:
            with self._context.lock:
                appending = self.stage.appending
                assert appending is not None
                self._growing = self._growing or (
                    self._load(appending.function, appending.is_narrow),
                    appending,
                )
        return self._growing

    def sizes(self, data: Mapping[Key, Any]) -> dict[str, int]:
        """Those that no input's shape gives. Raises Mismatch if a known input differs."""
        known: dict[str, int] = {}
        for each in self.stage.known:
            if not each.bind(as_array(data[each.key]), known):
                raise Mismatch("an input that the stage relies on has changed")
        if self.stage.seed is not None:
            known[self.stage.seed] = _seeds.getrandbits(31)
        return known

    def _bind(self, inputs: Mapping[str, Data], known: Bindings) -> Bindings:
        """Checks the inputs as the model has them."""
        bindings = bind_symbols(self.stage.signature.inputs, inputs, known)
        checked_sizes(self.stage.signature, bindings)
        return bindings

    def run(self, data: dict[Key, Any], log: Log, queued: Queued | None = None) -> None:
        """Add its outputs to `data`. Raises Mismatch, before any work, if it does not apply."""
        stage = self.stage
        inputs = dict(zip(stage.inputs, map(data.__getitem__, stage.inputs.values()), strict=True))
        known = self.sizes(data) if stage.known or stage.seed else NOTHING
        if stage.appending is not None:
            self._append(inputs, known, data, log)
            return
        if (program := self.program) is None:
            self._bind(inputs, known)
            program = self._plain()
        if (
            queued
            and isinstance(program, GpuProgram)
            and not (stage.steps or stage.rest or log.watch)
        ):
            data |= queued.submit(program, inputs, known, stage.outputs, log)[0]
        elif log.targets or log.watch:
            self._execute(program, inputs, known, stage.kept, data, log)
        else:
            self.pass_on(program.execute(inputs, NOTHING, stage.kept, known), data, log)

    def _append(
        self, inputs: Mapping[str, Data], known: Bindings, data: dict[Key, Any], log: Log
    ) -> None:
        stage, bindings = self.stage, self._bind(inputs, known)
        appending = stage.appending
        assert appending is not None
        may_copy = MISPLACED in appending.function.signature.outputs
        # Once rows have gone elsewhere than to the end, they will again.
        if not may_copy or not any(
            isinstance(inputs[x.source], Ragged) for x in appending.growths.values()
        ):
            with contextlib.suppress(Misplaced):
                self._grow(inputs, bindings, data, log)
                return
        self._execute(self._plain(), inputs, known, stage.kept, data, log)
        for key in (stage.outputs[name] for name in appending.growths if name in stage.kept):
            data[key] = Ragged(data[key])

    def _grow(
        self, inputs: Mapping[str, Data], bindings: Bindings, data: dict[Key, Any], log: Log
    ) -> None:
        """A run writes only beyond the caches' ends, so one that overflows can be repeated."""
        while True:
            program, appending = self.growing()
            growths, lengths = appending.growths, appending.lengths.evaluate(bindings)
            kept = [name for name in self.stage.kept if name not in growths]
            try:
                wholes = reserve(
                    self._context.device, growths.values(), inputs, lengths, log.coming
                )
                self._execute(program, {**inputs, **wholes}, bindings, kept, data, log)
                break
            except Overflow as overflow:
                if overflow.value is not None and program.widens(overflow):
                    continue
                with self._context.lock:  # a cache itself has overflowed
                    if appending is self.stage.appending:
                        if not appending.is_narrow:
                            raise
                        self._compile(False)
        for name, x in growths.items():
            data[self.stage.outputs[name]] = Cache(wholes[x.source], x, lengths[x.after])

    def _execute(
        self,
        program: Program,
        inputs: Mapping[str, Data],
        known: Bindings,
        kept: Collection[str],
        data: dict[Key, Any],
        log: Log,
    ) -> None:
        wanted = {k: log.targets[x] for k, x in self.stage.outputs.items() if x in log.targets}
        targets = {name: x for name, x in wanted.items() if isinstance(x, Tensor)}
        kept = [name for name in dict.fromkeys([*kept, *wanted]) if name not in targets]
        watch = log.watch or (lambda *_: None)
        try:
            self.pass_on(program.execute(inputs, targets, kept, known), data, log)
        except FailedCheck as failure:
            if not isinstance(failure, Overflow):  # which is followed by another run
                watch(program, inputs, known)
            raise
        watch(program, inputs, known)

    def pass_on(self, outcome: Outcome, data: dict[Key, Any], log: Log) -> None:
        if outcome.outputs.pop(MISPLACED, False):
            raise Misplaced("a cache was written elsewhere than at its end")
        log.dispatches.append(outcome.dispatches)
        log.shaders.add(outcome.shaders)
        for name, result in outcome.outputs.items():
            data[self.stage.outputs[name]] = result
