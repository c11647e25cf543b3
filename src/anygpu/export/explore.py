"""Grows a module's whole tree of stages without running it.

A session imports a stage when a run first needs it. An exported model has no importer, so this
traces one for a combination of sizes, strikes out all that its guards serve, and repeats. What
depends on data is tried both ways, or at many values.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from anygpu import activity
from anygpu.compiler.emit import SymbolNames, signature_of
from anygpu.errors import Error, InputError, UnsupportedError
from anygpu.export import forms, loops
from anygpu.export.forms import Form, Leaf, StageForms
from anygpu.export.paths import NeedsData, Path
from anygpu.export.points import Axis, Points, joined
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Graph, Value
from anygpu.ir.sizes import Symbol
from anygpu.module.expressions import Expressions
from anygpu.module.module import Block, HostCall, Key, Loop, Rename, Scan, Stage
from anygpu.onnx.stages import BlockImporter, Compilable, ImportedStage
from anygpu.onnx.tasks import describe

MOST_STAGES = 48  # of one block
MOST_RANK = 8
_MOST_REFUSALS, _MOST_REPAIRS = 128, 8

Forms = dict[Key, Form]


@dataclass
class Traced:
    """What it takes to compile a stage, and the points that reach it."""

    compilable: Callable[[], contextlib.AbstractContextManager[Compilable]]
    points: Points
    precision: str = "model"
    constants: dict[Key, Array] = field(default_factory=dict)  # that its steps or results need
    dead: list[Key] = field(default_factory=list)  # values that the rest does not read


def stages_in(block: Block) -> Iterator[Stage]:
    blocks = [block]
    for each in blocks:
        for stage in each.stages:
            yield stage
            blocks += [x.body for x in stage.steps if isinstance(x, Loop | Scan)]
            blocks += [stage.rest] if stage.rest else []


def block_of(graph: Graph, outputs: Mapping[str, Value], points: Points) -> tuple[Block, Traced]:
    """One stage, whose values have the names of the graph's inputs and outputs."""
    names = SymbolNames()
    keys: list[dict[str, Key]] = [{name: name for name in x} for x in (graph.inputs, outputs)]
    signature = signature_of(graph, outputs, {}, names)
    stage = Stage({}, [], None, keys[0], keys[1], signature, (), {}, {}, [], [], None)
    compilable = Compilable(graph, outputs, {}, names, {}, Expressions((), {}, ()))
    return Block([*outputs], [stage]), Traced(lambda: contextlib.nullcontext(compilable), points)


def _too_many(path: Path) -> UnsupportedError:
    fixed = [x for x in path.assumptions() if x.endswith("== 0")] or path.assumptions()
    return UnsupportedError(
        f"the model needs other code for more than {MOST_STAGES} sets of sizes, such as for "
        f"{', '.join(fixed[-3:])}. Give narrower ranges with --size"
    )


def _is_meant(axes: Sequence[Axis], named: Sequence[Axis]) -> bool:
    """Whether sizes that break a model's requirement on these axes are of interest.

    They can only be those at which a side happens to be 1, and is broadcast.
    """
    declared = [x for x in axes if x.is_declared]
    is_pair = len(axes) == 2 and (axes[0].low, axes[0].high) == (axes[1].low, axes[1].high)
    is_unnamed_pair = is_pair and not any(x in named for x in axes)
    return any(x.is_data for x in axes) or (bool(declared) and not is_unnamed_pair)


class Explorer:
    """`named` are the axes that the model has names for."""

    def __init__(self, named: Sequence[Axis]) -> None:
        self._named = named
        self.traced: dict[Stage, Traced] = {}
        self.refusal: Error | None = None  # the first
        self.has_given_up = False  # on some points, after many refusals

    def _trace(self, importer: BlockImporter, given: Forms, points: Points, row: int) -> Path:
        activity.check()
        try:
            path = Path(importer, given, {k: int(x[row]) for k, x in points.columns.items()})
        except NeedsData as need:
            raise UnsupportedError(
                f"the model's shapes depend on {need}. An export takes only a few integers for "
                "that; make it a constant"
            ) from None
        self.refusal = self.refusal or path.refusal
        return path

    def _paths(
        self, importer: BlockImporter, given: Forms, left: Points, is_entry: bool
    ) -> list[Path]:
        fixed: set[Symbol] = set() if is_entry else set(left.columns)  # earlier guards rest on them
        left = left.drawing(size for form in given.values() for size in form.shape)
        paths: list[Path] = []
        while len(left):
            # After a refusal it tries small numbers, such as an axis has to be.
            is_refused = paths and paths[-1].refusal and len(paths) % 2 == 0
            row = int(left.distances(lambda _: 1).argmin()) if is_refused else left.most_typical()
            paths.append(path := self._trace(importer, given, left, row))
            before, (left, mended) = left, path.take(left, fixed)
            if not path.taken and left.columns.keys() == before.columns.keys():
                left = left[np.arange(len(left)) != row]
            for _ in range(_MOST_REPAIRS):
                if mended:
                    points, mended = joined(mended), []
                    for each in paths:
                        points, more = each.take(points, fixed)
                        mended += more
                    left = joined([left, points])
            ties = [x for x, axes in path.requirements() if not _is_meant(axes, self._named)]
            if ties and path.imported:
                left = left[left.bound(path.bindings).holds(ties)]
            if sum(x.imported is not None for x in paths) > MOST_STAGES:
                raise _too_many(path)
            if sum(x.imported is None for x in paths) > _MOST_REFUSALS:
                self.has_given_up = True
                break
        return paths

    def explore(
        self, importer: BlockImporter, block: Block, given: Forms, points: Points
    ) -> list[Leaf]:
        """Fills the block in. A chain of stages may be thousands long, so this does not recurse."""
        leaves, is_entry = [], not self.traced
        blocks = [(importer, block, given, points)]
        while blocks:
            importer, block, given, points = blocks.pop()
            operands, around = importer.frontend.keys.operands, importer.around
            shapes = {operands[key]: form.shape for key, form in given.items()}
            importer.around = replace(around, dimensions={**around.dimensions, **shapes})
            paths = self._paths(importer, given, points, is_entry)
            block.stages, is_entry = [], False
            for path in paths:
                if (imported := path.imported) is None or not path.taken:
                    continue
                block.stages.append(stage := imported.stage)
                traced, after = self._follow(path, imported, given)
                if imported.rest is None or stage.rest is None:
                    results = [self._form(imported, after, key) for key in block.results]
                    leaves.append(Leaf(results, traced.points))
                else:
                    live = {key: after[key] for key in stage.live if key in after}
                    traced.dead = [key for key in after if key not in live]
                    blocks.append((imported.rest, stage.rest, live, traced.points))
        return leaves

    def _form(self, imported: ImportedStage, known: Forms, key: Key) -> Form:
        if key in known:
            return known[key]
        array = self.traced[imported.stage].constants[key] = imported.constant(key)
        if array.dtype not in dtypes.ALL:
            raise UnsupportedError(f"an exported model cannot have a constant of {array.dtype}")
        return forms.of_constant(array)

    def _follow(self, path: Path, imported: ImportedStage, given: Forms) -> tuple[Traced, Forms]:
        """Gives the forms of all values after the stage and its steps."""
        stage, points = imported.stage, joined(path.taken)
        traced = Traced(lambda: imported.graph_for(None), points, imported.frontend.precision)
        self.traced[stage], own = traced, StageForms(path.inputs)
        with traced.compilable() as compilable:
            after = given | {stage.outputs[k]: own.of(x) for k, x in compilable.outputs.items()}
        for number, step in enumerate(stage.steps):
            if isinstance(step, Rename):
                after[step.target] = self._form(imported, after, step.source)
            elif isinstance(step, HostCall):
                node = imported.host_nodes[number].task.node
                assert node is not None
                raise UnsupportedError(f"{describe(node)} needs the CPU, for its strings or maps")
            else:
                inputs = [x if x is None else self._form(imported, after, x) for x in step.inputs]
                body = functools.partial(self.explore, imported.importers[number], step.body)
                results = loops.results_of(
                    step, inputs, after, functools.partial(body, points=points)
                )
                if results is None:
                    raise self.refusal or InputError(f"{step.node} takes no sizes")
                after |= dict(zip(step.outputs, results, strict=False))
        if (rank := max((len(x.shape) for x in after.values()), default=0)) > MOST_RANK:
            raise UnsupportedError(f"a value has {rank} axes, and an export's have {MOST_RANK}")
        return traced, after
