"""The two ways to run a model: as flows of our own programs, or whole on ONNX Runtime."""

import abc
import contextlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from anygpu.errors import UnsupportedError
from anygpu.onnx.model import Model
from anygpu.onnx.tasks import Key, Task
from anygpu.onnx.trace import Dimensions, Surroundings, as_array
from anygpu.runtime.device import Device
from anygpu.runtime.tensor import Tensor
from anygpu.session import provider
from anygpu.session.conversion import Conversion
from anygpu.session.flow import Data, Flow, Settings
from anygpu.session.ownership import Owners
from anygpu.session.report import Fallback, Log


class Job(NamedTuple):
    data: Data
    carried: Mapping[Key, Key]  # the input that each output becomes in the next run
    before: tuple[Conversion, ...] = ()
    after: tuple[Conversion, ...] = ()


def _owned(outputs: Data, job: Job, log: Log) -> Data:
    """A tensor that is carried, or that was asked for in this place, stays where it is."""
    owners = Owners([*job.data.values(), *log.targets.values()])
    return {
        key: x
        if isinstance(x, Tensor) and (key in job.carried or x is log.targets.get(key))
        else owners.own(x)
        for key, x in outputs.items()
    }


class Executor(abc.ABC):
    def __init__(self, model: Model, settings: Settings) -> None:
        self.device = settings.device
        self._model, self._settings = model, settings
        self._alone: dict[Conversion, Flow] = {}

    @abc.abstractmethod
    def run(self, job: Job, log: Log) -> Data:
        """The outputs, or what they were converted to."""

    def convert(self, conversion: Conversion, data: Data, log: Log) -> Data:
        """Run a conversion without the model."""
        results = list(conversion.results.values())
        if conversion not in self._alone:
            around = Surroundings({}, conversion.dimensions, ())
            settings = conversion.added_to(self._settings)
            self._alone[conversion] = Flow(settings, conversion.tasks, results, results, around)
        return dict(zip(results, self._alone[conversion].run(dict(data), log), strict=True))


class Flows(Executor):
    """Runs a model on a GPU, or on the NumPy definitions."""

    def __init__(self, model: Model, settings: Settings, tasks: Sequence[Task]) -> None:
        super().__init__(model, settings)
        self._tasks = tasks
        self._flows: dict[Hashable, tuple[Flow, list[Key]]] = {}

    def run(self, job: Job, log: Log) -> Data:
        # A fed weight is no longer a constant. The data also tell the conversions before.
        key = frozenset(job.data), frozenset(job.carried.items()), job.after
        flow, results = self._flows.get(key) or self._flows.setdefault(key, self._new_flow(job))
        data = dict(job.data)
        values = flow.finish(first := flow.start(data, log), data, log)
        log.stage = None if first.steps or first.rest else first.stage
        outputs = dict(zip(results, values, strict=True))
        return outputs if log.stage else _owned(outputs, job, log)

    def _new_flow(self, job: Job) -> tuple[Flow, list[Key]]:
        graph, infos, settings = self._model.ir.graph, self._model.infos, self._settings
        dimensions: dict[Key, Dimensions] = {
            x: shape for x in graph.inputs if (shape := infos[x].shape) is not None
        }
        for conversion in (*job.before, *job.after):
            settings, dimensions = conversion.added_to(settings), dimensions | conversion.dimensions
        before, after = (
            [x for each in side for x in each.tasks] for side in (job.before, job.after)
        )

        converted = [conversion.source for conversion in job.after]
        plain = [x for x in graph.outputs if x not in converted]
        made = [x for conversion in job.after for x in conversion.results.values()]
        results: list[Key] = [*plain, *made]
        on_host = [x for x in (*plain, *made) if x not in job.carried]
        tasks, around = [*before, *self._tasks, *after], Surroundings({}, dimensions, ())
        return Flow(settings, tasks, results, on_host, around, job.carried), results


class _OnNumpy(Flows):
    def run(self, job: Job, log: Log) -> Data:
        with self._model.weights:  # which it reads in every run
            return super().run(job, log)


class Whole(Executor):
    """Hands a model to ONNX Runtime. `fallbacks` are the nodes that it runs on the CPU."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        session: provider.Provider,
        fallbacks: Sequence[Fallback] = (),
    ) -> None:
        super().__init__(model, settings)
        self._session, self._fallbacks = session, dict.fromkeys(fallbacks)

    def run(self, job: Job, log: Log) -> Data:
        data, graph = dict(job.data), self._model.ir.graph
        for conversion in job.before:
            data |= self.convert(conversion, data, log)
        outputs = self._session.run(
            {f"{x.name}": as_array(data[x]) for x in graph.inputs if x in data}
        )
        results: Data = dict(zip(graph.outputs, outputs, strict=True))
        for conversion in job.after:
            assert conversion.source is not None
            source: Data = {conversion.source: results.pop(conversion.source)}
            results |= self.convert(conversion, source, log)
        log.fallbacks |= self._fallbacks
        return results


def on_cpu(model: Model, settings: Settings, tasks: Sequence[Task]) -> Executor:
    """ONNX Runtime's CPU provider or, if that cannot take the model, the NumPy definitions."""
    settings = replace(settings, device=Device("cpu"), options={}, fallback=True)
    if not any((x.domain, x.op_type) in settings.operators for x in model.ir.graph.all_nodes()):
        with contextlib.suppress(UnsupportedError):
            return Whole(model, settings, provider.for_model(model))
    return _OnNumpy(model, settings, tasks)
