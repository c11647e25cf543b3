"""A model with its interface in C and its whole tree of stages, before any GPU is thought of."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from anygpu.backends.base import Capabilities, Feature
from anygpu.errors import InputError, UnsupportedError
from anygpu.export import forms, pictures
from anygpu.export.explore import MOST_RANK, Explorer, Traced, block_of, stages_in
from anygpu.export.points import MOST_POINTS, Axis, Points, Role
from anygpu.graphics.formats import Format
from anygpu.images.format import ImageFormat
from anygpu.images.imaging import Imaging
from anygpu.images.placement import fixed_sides
from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Graph
from anygpu.ir.sizes import Shape, Size, Symbol
from anygpu.kernels import support
from anygpu.module.function import Files
from anygpu.module.interface import TensorInfo
from anygpu.module.module import Block, Key, Stage
from anygpu.module.plan import MOST_ELEMENTS
from anygpu.onnx.loading import LoadedModel
from anygpu.onnx.stages import Frontend, Keys, entry
from anygpu.session.samples import Ranged
from anygpu.session.state import State

LARGEST_SIZE = 2**31 - 2
_ANY_GPU = Capabilities(frozenset(Feature))


class Port(NamedTuple):
    """An input, with its shape, or an output."""

    name: str
    key: Key
    dtype: DType
    shape: Shape | None = None
    picture: Format | None = None
    carried: int | None = None  # the number of the port at the other end
    repitch: Block | None = None


@dataclass
class Program:
    inputs: list[Port]
    outputs: list[Port]
    block: Block
    stages: dict[Stage, Traced]
    files: Files | None = None
    notes: list[str] = field(default_factory=list)  # what the user should know

    @property
    def is_fp16(self) -> bool:
        return any(x.precision == "fp16" for x in self.stages.values())


class Settings(NamedTuple):
    precision: str = "model"
    carried: Mapping[str, str] = {}  # the input that each output becomes
    pictures: Mapping[str, Format] = {}  # by input or output
    images: ImageFormat | None = None
    output_images: ImageFormat | None = None


class _Axes:
    """Gives each size of the inputs its number or its axis."""

    def __init__(self, sizes: Ranged) -> None:
        given = (x if isinstance(x, int) else x[-1] for shape in sizes.values() for x in shape)
        if max(given, default=0) > LARGEST_SIZE:
            raise InputError(f"--size: a size can be {LARGEST_SIZE:,} at most")
        self._sizes = sizes
        self.named: dict[str, Size] = {}
        self.all: list[Axis] = []

    def _new(self, name: str, given: int | range | None, role: Role, may_be_empty: bool) -> Size:
        if isinstance(given, int) or (given is not None and len(given) == 1):
            return given if isinstance(given, int) else given[0]
        apart = sum(x.role == role for x in self.all) % 4 * (1 if role == "batch" else 32)
        self.all.append(axis := Axis(name, role, given, apart))
        axis.low -= may_be_empty and given is None
        return axis

    def shape(self, info: TensorInfo, is_carried: bool) -> Shape:
        stated, declared = self._sizes.get(info.name), info.shape
        if stated is None and declared is None:
            raise InputError(f"input {info.name!r} has no shape: give --size {info.name}=SHAPE")
        declared = (None,) * len(stated or ()) if declared is None else declared
        if stated is not None and len(stated) != len(declared):
            raise InputError(
                f"--size: input {info.name!r} has {len(declared)} axes, not {len(stated)}"
            )
        shape: list[Size] = []
        for at, size in enumerate(declared):
            given = stated[at] if stated else self._sizes.get(f"{size}", (None,))[0]
            role: Role = "side" if info.kind == "image" or len(declared) > 3 else "length"
            is_batch = at == 0 < len(declared) - 1 and info.kind != "image"
            kind: tuple[Role, bool] = "batch" if is_batch else role, is_carried and at > 0
            if isinstance(size, int):
                if stated and given not in (size, range(size, size + 1)):
                    raise InputError(f"--size: axis {at} of input {info.name!r} is fixed at {size}")
                shape.append(size)
            elif size is None or stated or size in declared[:at]:  # such as "dynamic" for each side
                shape.append(self._new(f"{info.name}[{at}]", given, *kind))
            else:
                if size not in self.named:
                    self.named[size] = self._new(size, given, *kind)
                shape.append(self.named[size])
        return tuple(shape)


def _points(axes: Sequence[Axis], inputs: Sequence[Port]) -> Points:
    points = Points.of(axes)
    fits = np.ones(len(points), bool)
    for shape in {port.shape or () for port in inputs}:
        columns = (points.columns[x] if isinstance(x, Symbol) else x for x in shape)
        fits &= math.prod(np.asarray(x, np.float64) for x in columns) <= MOST_ELEMENTS
    if not fits.any():
        raise InputError(f"an input of these sizes would have over {MOST_ELEMENTS:,} elements")
    return points[fits]


def _repitch(format: Format, stages: dict[Stage, Traced]) -> Block:
    result = pictures.repitched(graph := Graph(), format)
    symbols = {x for value in graph.inputs.values() for x in value.shape if isinstance(x, Symbol)}
    points = Points({symbol: np.array([1024]) for symbol in symbols}, 1)
    block, traced = block_of(graph, {"result": result}, points)
    stages[block.stages[0]] = traced
    return block


class Model:
    """`inputs` are those that the exported model will have, whose sizes can be declared."""

    def __init__(self, loaded: LoadedModel, settings: Settings) -> None:
        self._loaded, self._settings = loaded, settings
        interface = self._loaded.interface
        self._imaging = Imaging(self._loaded, settings.images, settings.output_images, ())
        State(settings.carried)._check(interface)
        given = [*(interface.inputs[name] for name in interface.required), *interface.outputs]
        for info in given:
            if info.kind not in ("tensor", "image") or info.dtype not in (*dtypes.ALL, None):
                raise UnsupportedError(
                    f"{info.name!r} is {info.type}, and an export has only tensors of numbers"
                )
        for name in settings.pictures:
            if name in (*settings.carried, *settings.carried.values()):
                raise InputError(f"{name!r} cannot be both carried and a picture")
        if optional := set(settings.carried.values()).difference(interface.required):
            raise InputError(
                f"input {optional.pop()!r} has a weight, so an export takes it as a constant"
            )
        self.inputs = [self._described(interface.inputs[name]) for name in interface.required]

    def _described(self, info: TensorInfo) -> TensorInfo:
        if (format := self._settings.pictures.get(info.name)) is None:
            return TensorInfo(info.name, info.dtype, info.shape)
        convention = self._imaging.inputs[info.name].feeder.convention
        own = convention.axes.height, convention.axes.width
        keeps = (
            not any(fixed_sides(convention)) and len({x for x in own if isinstance(x, str)}) == 2
        )
        sides = own if keeps else ("height", "width")
        return TensorInfo(info.name, format.dtype, (*sides, len(format.letters)), "image")

    def program(self, sizes: Ranged) -> Program:
        settings, model, axes = self._settings, self._loaded.parsed(), _Axes(sizes)
        formats, carried = settings.pictures, settings.carried
        names = [x.name for x in self._loaded.interface.outputs]
        feeders = {
            x.name: self._imaging.inputs[x.name].feeder for x in self.inputs if x.name in formats
        }
        before = {k: pictures.before(k, formats[k], x.convention) for k, x in feeders.items()}
        after = {
            k: pictures.after(k, formats[k], self._imaging.outputs[k])
            for k in names
            if k in formats
        }
        sources = {source: names.index(name) for name, source in carried.items()}
        inputs = []
        for info in self.inputs:
            key = before[info.name].inputs["pixels"] if info.name in before else info.name
            shape = axes.shape(info, info.name in sources)
            if info.dtype is None or len(shape) > MOST_RANK:
                raise UnsupportedError(
                    f"input {info.name!r} must have a type, and at most {MOST_RANK} axes"
                )
            inputs.append(
                Port(
                    info.name,
                    key,
                    info.dtype,
                    shape,
                    formats.get(info.name),
                    sources.get(info.name),
                )
            )

        block = Block([after[name].results["pixels"] if name in after else name for name in names])
        obstacle = functools.partial(support.obstacle, capabilities=_ANY_GPU)
        frontend = Frontend(
            keys := Keys(model), model.opsets, {}, obstacle, "a GPU", settings.precision
        )
        importer = entry(
            model, frontend, [*before.values(), None, *after.values()], block.results, {}
        )
        given = {x.key: forms.of_data(x.dtype, x.shape or ()) for x in inputs}
        for key in given:
            keys.value(key)
        explorer = Explorer([x for x in axes.named.values() if isinstance(x, Axis)])
        with self._loaded.files:
            leaves = explorer.explore(importer, block, given, _points(axes.all, inputs))
        if not leaves:
            raise explorer.refusal or InputError("the model takes none of these sizes")

        targets = {name: [x.name for x in inputs].index(source) for name, source in carried.items()}
        outputs = [
            Port(name, key, form.dtype, None, formats.get(name), targets.get(name))
            for name, key, form in zip(names, block.results, leaves[0].results, strict=True)
        ]
        stages = {stage: explorer.traced[stage] for stage in stages_in(block)}
        repitch = functools.cache(functools.partial(_repitch, stages=stages))
        ports = (
            [
                x._replace(repitch=repitch(x.picture)) if x.picture and x.picture.dxgi else x
                for x in side
            ]
            for side in (inputs, outputs)
        )
        program = Program(next(ports), next(ports), block, stages, self._loaded.files)
        conventions = [
            *(x.convention for x in feeders.values()),
            *(self._imaging.outputs[k].convention for k in after),
        ]
        program.notes += [note for x in conventions if x for note in x.assumptions]
        if (
            math.prod(x.high - x.low + 1 for x in axes.all if x.is_declared) > MOST_POINTS
            and len(block.stages) > 1
        ):
            program.notes.append(
                "the ranges have too many combinations to try all, so each size was tried "
                "with only some of the others"
            )
        if explorer.has_given_up:
            program.notes.append(
                f"it refused many sizes ({explorer.refusal}), so some that it takes may be "
                "missing; narrower ranges in --size would find them"
            )
        return program
