"""A session's model as one program at fixed sizes, with its textures' conversions inside."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import onnx_ir

from anygpu.backends.base import stores_singly
from anygpu.errors import InputError, UnsupportedError
from anygpu.graphics import pictures
from anygpu.graphics.texture import Texture
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.onnx.agenda import Agenda
from anygpu.onnx.formatting import Formatter
from anygpu.onnx.stages import precision_for
from anygpu.onnx.tasks import Operand, Task, describe, tasks_of
from anygpu.onnx.trace import Surroundings, Tracer
from anygpu.runtime.memory.tensor import Tensor
from anygpu.runtime.program import Program
from anygpu.session.feeds import has_shape
from anygpu.session.report import Log
from anygpu.session.session import Session
from anygpu.session.state import State


class Whole(NamedTuple):
    program: Program
    inputs: dict[str, Any]  # those that it still takes


class _PassTracer(Tracer):
    def _seed(self) -> Size:
        raise UnsupportedError(
            "each frame would get the same random numbers; give the node a seed, or feed it noise"
        )


def _refusal(task: Task, reason: Formatter | str) -> UnsupportedError:
    what = f"{task.writes[0].name!r}" if task.node is None else describe(task.node)
    reason = reason if isinstance(reason, str) else "the host makes its strings or maps"
    return UnsupportedError(f"{what} cannot be recorded into a command buffer: {reason}")


class _Builder:
    def __init__(self, session: Session) -> None:
        self._session, self._settings = session, session._loaded.settings
        self.model = session._model.parsed()
        self._constants: dict[Operand, Any] = {}
        around = Surroundings(self._constants, {}, ())
        obstacle = session.device._obstacle
        self._tracer = _PassTracer(
            {}, around, self.model.opsets, obstacle, self._settings.operators
        )
        self._graph = self._tracer.graph
        self.log = Log(session.device.info.id)
        self.inputs: dict[str, Any] = {}

    def feed(self, name: str, given: Any, is_carried: bool) -> None:
        session = self._session
        key = next(x for x in self.model.ir.graph.inputs if x.name == name)
        if isinstance(given, Texture):
            if is_carried:
                raise InputError(
                    f"input {name!r} is carried, so it needs a Tensor or an array; a texture keeps "
                    "a value by being both an input and an output"
                )
            texels = self._graph.input(name, given.shape, given.dtype)
            self._tracer.values[key] = self._converted(name, texels, given)
            self.inputs[name] = given
            return
        data = session.preprocess({name: given})[name]
        if isinstance(data, Tensor) or is_carried:
            self._tracer.values[key] = self._graph.input(name, data.shape, data.dtype)
            self.inputs[name] = data
        else:
            self._constants[key] = data.copy()

    def _converted(self, name: str, texels: Value, texture: Texture) -> Value:
        image = self._session._loaded.imaging.inputs[name]
        info, what = image.info, f"input {image.info.name!r}"
        if texture.shape[-1] == 2:
            convention = pictures.pair_convention(what, info.dtype, info.shape)
        else:
            convention = image.feeder.convention
        self.log.assumptions += convention.assumptions
        value = pictures.to_tensor(texels, texture, convention)
        shape = tuple(map(self._graph.guards.fix, value.shape))
        if not has_shape(info, shape):
            needed = list(info.shape or ())
            raise InputError(f"{what} must have shape {needed}, but {texture} gives {list(shape)}")
        return value

    def trace(self, tasks: list[Task]) -> None:
        self._tracer.trace(Agenda.of(tasks))
        if self._tracer.outside:
            raise _refusal(*self._tracer.outside[0])
        for task in self._tracer.round.deferred.values():
            reason = "the host would have to read back a value that decides its sizes or its branch"
            raise _refusal(task, reason)

    def result(self, key: onnx_ir.Value, target: Tensor | Texture | None = None) -> Value:
        x, what = self._tracer.value(key), f"output {key.name!r}"
        if not isinstance(target, Texture):
            return x
        if target.shape[-1] == 2:
            shape = [*map(self._graph.guards.fix, x.shape)]
            convention = pictures.pair_convention(what, x.dtype, shape)
        else:
            x, convention = self._session._loaded.imaging.outputs[key.name].as_images(x)
        self.log.assumptions += convention.assumptions
        capabilities = self._session.device.capabilities
        assert capabilities is not None
        may_skip_alpha = stores_singly(capabilities, target.dtype.itemsize)
        return pictures.to_texels(what, x, target, convention, may_skip_alpha)

    def compile(self, tasks: list[Task], results: dict[str, Value], aliases: Any) -> Program:
        options, device = self._settings.options, self._session.device
        options = replace(options, precision=precision_for(tasks, options.precision))
        return device._program(device._compilation(self._graph, results, aliases, options))


def whole(
    session: Session,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Tensor | Texture],
    carried: Mapping[str, str],
) -> Whole:
    """Arrays become constants. Only what `outputs` and `carried` need is computed."""
    session._feeds.check_names(inputs)
    State(carried)._check(session._model.interface)  # refuses wrong names and types
    graph = session._model.parsed().ir.graph
    known = {f"{x.name}": x for x in graph.outputs}
    if unknown := [name for name in outputs if name not in known]:
        raise InputError(f"there is no output {unknown[0]!r}; the outputs are {list(known)}")

    builder = _Builder(session)
    for name, given in inputs.items():
        builder.feed(name, given, name in carried.values())
    tasks = tasks_of(graph, [known[name] for name in (*outputs, *carried)])
    builder.trace(tasks)

    results = {name: builder.result(known[name], target) for name, target in outputs.items()}
    aliases = {}
    for name, source in carried.items():
        value, before = builder.result(known[name]), builder.inputs.get(source)
        if before is None or value.shape != before.shape:
            has = "no first value" if before is None else f"the shape {list(before.shape)}"
            raise InputError(
                f"output {name!r} of shape {list(value.shape)} cannot be carried to input "
                f"{source!r}, which has {has}"
            )
        alias = f"{name} (carried)"
        results[alias], aliases[alias] = value, source
    program = builder.compile(tasks, results, aliases)
    session._say_assumptions(builder.log)
    return Whole(program, builder.inputs)
