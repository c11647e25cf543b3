"""A run that has been captured with its arguments, to be timed with any choice of kernels."""

from collections.abc import Mapping

from anygpu.backends.base import Span
from anygpu.compiler.lower import Lowering
from anygpu.module.expressions import Bindings
from anygpu.runtime.encoding import Invocation
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.plan import BoundPlan
from anygpu.runtime.profiling.timing import TimedRun
from anygpu.runtime.program import NOTHING, Data


class Capture:
    """Each of its runs overwrites an aliased input."""

    def __init__(
        self, program: GpuProgram, inputs: Mapping[str, Data], known: Bindings = NOTHING
    ) -> None:
        self.program, self.queue = program, program._queue
        tensors, self.outputs = program.on_device(inputs, known)
        self.bindings, _, self.layouts = program._arguments(tensors, self.outputs, known)
        self.spans = {n: x._span() for n, x in program._tensors(tensors, self.outputs).items()}

    def lowering(self, choices: Mapping[str, str]) -> Lowering:
        """With a kernel's name for each signature."""
        return self.program._plans.compilation().lowering(self.bindings, self.layouts, choices)


class Trial(TimedRun):
    """One choice of kernels, ready to run. `steps` are those that have work to do."""

    def __init__(self, capture: Capture, choices: Mapping[str, str]) -> None:
        plans, self.lowering = capture.program._plans, capture.lowering(choices)
        plan, pipelines, schedule = plans.compilation().plan(self.lowering, capture.layouts)
        bound = BoundPlan(plans.load(plan, pipelines), capture.bindings)
        scratch = Span(capture.queue.scratch().at_least(bound.scratch), 0, bound.scratch)
        super().__init__(capture.queue, Invocation(bound, capture.spans, scratch))
        launched = (step for step in schedule.steps if step.launch.groups != 0)
        self.steps = [step for step, grid in zip(launched, bound.grids(), strict=True) if grid[0]]
