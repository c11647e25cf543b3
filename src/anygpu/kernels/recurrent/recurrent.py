"""Runs a small recurrent layer in one workgroup a sequence, and a large one in a launch a step."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Graph
from anygpu.ir.sizes import Size, Symbol, next_power_of_two
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.function import Term
from anygpu.kernels.codegen.passes import THREADS, Pass, bound, in_registers
from anygpu.kernels.codegen.reader import Reader, widest_run
from anygpu.kernels.problem import Assertion, Launch, Problem, Stored
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import recurrence, recurrence_gradients

_LARGEST_RESIDENT = 128  # hidden units; more would wait on one core's reads of the weights
_RESIDENT_STEPS = 128  # in one launch, which keeps it under software drivers' limit on iterations
_WIDEST_TEAM = 16
_WIDEST_RUN = 8
_FIRST, _LAST, _GROUPS = map(Symbol, ("first", "last", "groups"))


class _Activation(Reader):
    def __init__(
        self, builder: Builder, name: str, activation: recurrence.Activation, dtype: DType
    ) -> None:
        super().__init__(builder, 1)
        x = Graph().input("x", (), dtype)
        self._given[x] = Term("x")
        self.after.append(f"return {self.read(activation(x), ()).code};")
        self.finish(f"{builder.type(dtype)} {name}({builder.type(dtype)} x)")


@dataclasses.dataclass(frozen=True)
class _Steps:
    """How the units of all sequences are spread over workgroups, and the steps over launches."""

    problem: Problem
    hidden: int
    team: int
    resident: bool

    @property
    def run(self) -> int:
        share = next_power_of_two(-(-self.hidden // self.team))
        return widest_run(self.hidden, min(_WIDEST_RUN, share))

    def template(self, builder: Pass, path: str) -> Launch:
        is_short = self.problem.specialised and self.hidden // self.team <= 64
        builder.define(TEAM=self.team, WIDTH=self.run, RESIDENT=self.resident)
        builder.define(UNROLL="UNROLL_IF_ROOMY" * is_short)
        builder.define(FIRST=builder.size(_FIRST), LAST=builder.size(_LAST))
        builder.sizes(BATCH=self.problem.anchor.shape[1], HIDDEN=self.hidden)
        return builder.launch(path, _GROUPS, subgroups=True)

    def launches(self, templates: Sequence[Launch]) -> list[Launch]:
        """Each of them in turn, for each span of steps."""
        steps, batch, _ = self.problem.anchor.shape
        span, least = (_RESIDENT_STEPS, 4 * _RESIDENT_STEPS) if self.resident else (1, 16)
        teams = sizes.ceil_divide(batch * self.hidden, THREADS // self.team)

        def launch(time: int, usual: Launch) -> Launch:
            is_needed = sizes.minimum(sizes.maximum(steps - time, 0), 1)
            own: dict[Size | Assertion, Size] = {
                _FIRST: time,
                _LAST: sizes.minimum(time + span, steps),
                _GROUPS: (batch if self.resident else teams) * is_needed,
            }
            given = tuple(own.get(x, x) for x in usual.parameters)
            counts = tuple(own.get(x, x) for x in usual.counts)
            return dataclasses.replace(usual, parameters=given, groups=own[_GROUPS], counts=counts)

        times = range(0, max(bound(self.problem, steps, least), 1), span)
        return [launch(time, usual) for time in times for usual in templates]


def _forward(steps: _Steps) -> list[Launch]:
    problem = steps.problem
    anchor, cell = problem.anchor, problem.anchor.attrs["cell"]
    inputs, weights, initial, extra, lengths = anchor.inputs
    # The states after even steps and after odd ones, unrounded, and a GRU's state once it is reset.
    states = Stored.dense(in_registers(anchor.dtype), (3, *anchor.shape[1:]))

    def template(*, resets: bool, advances: bool) -> Launch:
        builder = Pass(problem)
        builder.loads(input=inputs, initial=initial, extra=extra, length=lengths, state=states)
        builder.loads_runs(steps.run, weights=weights, initials=initial, states=states)
        builder.stores(state=states, result=problem.target)
        names = ("gate", "candidate", "squash")
        for name, function in zip(names, anchor.attrs["functions"], strict=False):
            _Activation(builder, name, function, states.dtype)
        builder.define(CELL=f"CELL_{cell.upper()}", NUMBER=builder.type(states.dtype))
        builder.define(RESETS=resets, ADVANCES=advances)
        return steps.template(builder, "recurrent/recurrent.slang")

    if cell == "gru" and not steps.resident:
        return steps.launches([template(resets=x, advances=not x) for x in (True, False)])
    return steps.launches([template(resets=cell == "gru", advances=True)])


def _backward(steps: _Steps) -> list[Launch]:
    anchor, builder = steps.problem.anchor, Pass(steps.problem)
    terms, weights = anchor.inputs
    states = Stored.dense(dtypes.float32, (2, *anchor.shape[1:]))
    builder.loads(term=terms, state=states)
    builder.loads_runs(steps.run, weights=weights, states=states)
    builder.stores(state=states, result=steps.problem.target)
    gates = steps.problem.guards.fix(weights.shape[1]) // steps.hidden
    builder.define(GATES=gates, HAS_CELL=anchor.attrs["has_cell"])
    builder.sizes(STEPS=anchor.shape[0])
    return steps.launches([steps.template(builder, "recurrent/adjoint.slang")])


def _candidates(
    problem: Problem, size: Size, build: Callable[[_Steps], list[Launch]]
) -> Iterator[Candidate]:
    hidden = problem.guards.fix(size)
    widest = 1 if problem.anchor.dtype == dtypes.float64 else _WIDEST_TEAM  # teams sum in float32
    if hidden <= _LARGEST_RESIDENT:
        team = widest
        while team * hidden > THREADS:
            team //= 2
        yield Candidate("resident", functools.partial(build, _Steps(problem, hidden, team, True)))
    yield Candidate("stepped", functools.partial(build, _Steps(problem, hidden, widest, False)))


@kernel(recurrence.RECURRENT, epilogue=False)
def recurrent(problem: Problem) -> Iterator[Candidate]:
    return _candidates(problem, problem.anchor.inputs[1].shape[1], _forward)


@kernel(recurrence_gradients.ADJOINT, epilogue=False)
def recurrent_adjoint(problem: Problem) -> Iterator[Candidate]:
    return _candidates(problem, problem.anchor.inputs[1].shape[0], _backward)
