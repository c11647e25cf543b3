"""Runs one graph in each variant, and holds every result against the NumPy definitions."""

import collections
from dataclasses import dataclass, field

import numpy as np

import anygpu
from anygpu.backends.base import Span
from anygpu.ir import dtypes
from anygpu.ir.graph import Kind, walk
from anygpu.runtime.fence import Overflow
from anygpu.runtime.program import Mismatch
from tests import masks
from tests.differential.arena import Arena, poison
from tests.differential.bounds import bounds
from tests.differential.operands import Operands
from tests.differential.rounding import distance
from tests.differential.storing import read_back
from tests.differential.variants import Variant

_TIGHT = 0.1  # of a typical element: a wider bound would let a wrong result pass
# A device frees a pipeline with its last program, and building it again takes most of a check.
_recent_pipelines = collections.deque(maxlen=4000)


class WrongResult(AssertionError):
    """An element lies outside its bound."""


@dataclass
class Report:
    """What a graph that passed has shown."""

    covered: set[str] = field(default_factory=set)
    operations: int = 0
    runs: int = 0
    tight: float = 0  # the share of its outputs that is tightly bounded, in the best run
    refusal: str = ""

    @property
    def verdict(self):
        if self.refusal:
            return "refused"
        return "clean" if self.runs and self.operations >= 3 and self.tight >= 0.5 else "trivial"


def _tight_share(balls):
    shares = []
    for ball in balls:
        if ball.centre.size:
            magnitudes = abs(ball.wide[np.isfinite(ball.wide)])
            typical = magnitudes.mean() if magnitudes.size else 0
            shares.append((ball.radius <= _TIGHT * typical).mean())
    return float(np.mean(shares)) if shares else 0


def _compare(name, result, expected, ball):
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        raise WrongResult(f"{name} is {result.dtype}{result.shape}, not {expected.shape}")
    if expected.dtype in dtypes.FLOATS:
        with np.errstate(all="ignore"):
            wrong = (distance(result, ball.centre) > ball.radius) & (distance(result, expected) > 0)
            for end in ball.ends():  # an output has no more than its own type's range
                wrong &= ~(np.isinf(result) & (end.astype(result.dtype) == result))
    elif expected.dtype == dtypes.bool_:
        wrong = np.where(ball.unknown, result.view(np.uint8) > 1, result.view(np.uint8) != expected)
    else:
        wrong = (result != expected) & ~ball.unknown
    if wrong.any():
        at = tuple(map(int, np.argwhere(wrong)[0]))
        raise WrongResult(
            f"{name}{list(at)} is {result[at]!s}, not {expected[at]!s} ± {ball.radius[at]:.2g} "
            f"({wrong.sum()} wrong in {expected.dtype}{list(expected.shape)})"
        )


def _poison_scratch(program):
    buffer = program._scratch.at_least(0)
    size = min(buffer.size, 1 << 18)
    program._queue.upload(poison(size), Span(buffer, 0, size))


class _Subject:
    """A graph, with a program for each variant that has been asked for."""

    def __init__(self, build, examples, mask, aliases, precision):
        self.operands = Operands(examples)
        self.graph, values = self.operands.graph, build(self.operands)
        self.outputs = {f"y{number}": value for number, value in enumerate(values)}
        self._mask, self._precision = mask, precision
        self._aliases = {  # other examples may give an output another shape
            y: x for y, x in aliases.items() if self.outputs[y].shape == self.graph.inputs[x].shape
        }
        self._reference = anygpu.Device("cpu").compile(self.graph, self.outputs)
        self._programs = {}

    def expect(self, lengths, run):
        """Raises Mismatch for sizes that the graph cannot take."""
        self._arrays = self.operands.arrays(lengths, run)
        self._expected = self._reference.run(self._arrays)
        given = {self.graph.inputs[name]: array for name, array in self._arrays.items()}
        bindings = self.operands.bindings(lengths)
        balls = bounds(list(self.outputs.values()), given, bindings, self._precision)
        self.balls = {name: balls[x] for name, x in self.outputs.items()}

    def _compare(self, results):
        for name, expected in self._expected.items():
            _compare(name, results[name], expected, self.balls[name])

    def _run_watched(self, program, layout, covered):
        """Again after each overflow, as the program itself would."""
        program.watch(self._arrays)
        while True:
            arena = Arena(program, self._arrays, layout)
            _recent_pipelines.extend(arena.plan.loaded.pipelines)
            try:
                return arena, arena.run_watched()
            except Overflow as overflow:
                before = program._plans.compilation().optimised
                if not program.widens(overflow) or program._plans.compilation().optimised is before:
                    raise
                covered.add("setting an overflow")

    def run(self, variant, layout, covered):
        """Returns the dispatches."""
        with variant.in_force(covered):
            if variant not in self._programs:
                device = masks.opened(self._mask if variant.fused else "full")
                self._programs[variant] = variant.compile(
                    device, self.graph, self.outputs, self._aliases, self._precision
                )
            program = self._programs[variant]
            arena, results = self._run_watched(program, layout, covered)
            self._compare(results)
            if variant.fused:
                _poison_scratch(program)
                self._compare(arena.run_plainly(read_back(program)))
        steps = arena.steps
        covered.update(f"kernel {step.info.kernel.split()[0]}" for step in steps)
        covered.update("pass together" for step in steps if step.companions)
        return [step.info for step in steps]


def _run_variants(subject, fused, layout, report):
    queue = [fused, Variant(fused=False, pick=1)]
    for variant in queue:
        try:
            dispatches = subject.run(variant, layout if variant.fused else "dense", report.covered)
        except Exception as error:
            error.add_note(f"It ran {variant}.")
            raise
        if variant.metacommands and any(x.metacommand for x in dispatches):
            queue.append(variant._replace(metacommands=False))  # else the kernels are the same


def check(
    build,
    runs=({},),
    *,
    mask="full",
    precision="model",
    hinted=False,
    layout="dense",
    aliases=None,
    pick=0,
):
    """Raises an exception unless the graph that `build` makes is computed rightly in every way.

    `runs` has the symbols' values for each run. If they are `hinted`, the graph is built with the
    first as examples, and again whenever a guard fails, as a session does.
    """
    report, subject = Report(), None
    settings = (mask, aliases or {}, precision)
    for number, lengths in enumerate(runs):
        try:
            subject = subject or _Subject(build, lengths if hinted else None, *settings)
            try:
                subject.expect(lengths, number)
            except Mismatch:
                if not hinted:
                    continue
                subject = _Subject(build, lengths, *settings)
                subject.expect(lengths, number)
                report.covered.add("setting a failed guard")
        except anygpu.InputError:  # the graph is not valid for these sizes
            continue
        try:
            _run_variants(subject, Variant(pick=pick), layout, report)
        except anygpu.UnsupportedError as error:
            report.refusal = str(error)
            break
        except Exception as error:
            error.add_note(f"That was run {number}, with the sizes {lengths}.")
            raise
        report.runs += 1
        report.tight = max(report.tight, _tight_share(subject.balls.values()))
        values = [x for x in walk(subject.outputs.values()) if x.op.kind is not Kind.LEAF]
        report.operations = sum(x.op.name not in ("broadcast", "reshape") for x in values)
        report.covered.update(f"op {x.op}" for x in values)
        report.covered.update(f"type {x.dtype}" for x in values)
        report.covered.update(f"numbers {x}" for x in subject.operands.kinds)

    flags = {"aliases": aliases, "other kernels": pick, "changing sizes": report.runs > 1}
    names = [f"mask {mask}", f"precision {precision}", f"layout {layout}"]
    report.covered.update(f"setting {x}" for x in (*names, *filter(flags.get, flags)))
    return report
