"""Runs a small recurrent layer in one workgroup a sequence, and a large one in a launch a step."""

import dataclasses
import functools
from collections.abc import Iterator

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
from anygpu.ops import recurrence

_LARGEST_RESIDENT = 128  # hidden units; more would wait on one core's reads of the weights
_RESIDENT_STEPS = 128  # in one launch, which keeps it under software drivers' limit on iterations
_WIDEST_TEAM = 16
_WIDEST_RUN = 8


class _Activation(Reader):
    def __init__(
        self, builder: Builder, name: str, activation: recurrence.Activation, dtype: DType
    ) -> None:
        super().__init__(builder, 1)
        x = Graph().input("x", (), dtype)
        self._given[x] = Term("x")
        self.after.append(f"return {self.read(activation(x), ()).code};")
        self.finish(f"{builder.type(dtype)} {name}({builder.type(dtype)} x)")


def _build(problem: Problem, team: int, resident: bool) -> list[Launch]:
    anchor, cell = problem.anchor, problem.anchor.attrs["cell"]
    inputs, weights, initial, extra, lengths = anchor.inputs
    (steps, batch, width), hidden = anchor.shape, problem.guards.fix(weights.shape[1])
    # The states after even steps and after odd ones, unrounded, and a GRU's state once it is reset.
    states = Stored.dense(in_registers(anchor.dtype), (3, batch, width))
    units = THREADS // team
    width_of_run = widest_run(hidden, min(_WIDEST_RUN, next_power_of_two(-(-hidden // team))))
    first, last, groups = map(Symbol, ("first", "last", "groups"))

    @functools.cache
    def any_launch(*, resets: bool, advances: bool) -> Launch:
        builder = Pass(problem)
        builder.loads(input=inputs, initial=initial, extra=extra, length=lengths, state=states)
        builder.loads_runs(width_of_run, weights=weights, initials=initial, states=states)
        builder.stores(state=states, result=problem.target)
        names = ("gate", "candidate", "squash")
        for name, function in zip(names, anchor.attrs["functions"], strict=False):
            _Activation(builder, name, function, states.dtype)
        builder.define(
            CELL=f"CELL_{cell.upper()}",
            NUMBER=builder.type(states.dtype),
            TEAM=team,
            UNROLL="UNROLL_IF_ROOMY" * (problem.specialised and hidden // team <= 64),
            WIDTH=width_of_run,
            RESIDENT=resident,
            RESETS=resets,
            ADVANCES=advances,
            FIRST=builder.size(first),
            LAST=builder.size(last),
        )
        builder.sizes(BATCH=batch, HIDDEN=hidden)
        return builder.launch("recurrent/recurrent.slang", groups, subgroups=True)

    def launch(time: int, *, resets: bool, advances: bool) -> Launch:
        usual = any_launch(resets=resets, advances=advances)
        count = batch if resident else sizes.ceil_divide(batch * hidden, units)
        own: dict[Size | Assertion, Size] = {
            first: time,
            last: sizes.minimum(time + (_RESIDENT_STEPS if resident else 1), steps),
            groups: count * sizes.minimum(sizes.maximum(steps - time, 0), 1),
        }
        parameters = tuple(own.get(x, x) for x in usual.parameters)
        counts = tuple(own.get(x, x) for x in usual.counts)
        return dataclasses.replace(usual, parameters=parameters, groups=own[groups], counts=counts)

    resets = cell == "gru"
    if resident:
        times = range(0, max(bound(problem, steps, 4 * _RESIDENT_STEPS), 1), _RESIDENT_STEPS)
        return [launch(time, resets=resets, advances=True) for time in times]
    return [
        launch(time, resets=not advances, advances=advances)
        for time in range(max(bound(problem, steps, 16), 1))
        for advances in ((False, True) if resets else (True,))
    ]


@kernel(recurrence.RECURRENT, epilogue=False)
def recurrent(problem: Problem) -> Iterator[Candidate]:
    hidden = problem.guards.fix(problem.anchor.inputs[1].shape[1])
    widest = 1 if problem.anchor.dtype == dtypes.float64 else _WIDEST_TEAM  # teams sum in float32
    if hidden <= _LARGEST_RESIDENT:
        team = widest
        while team * hidden > THREADS:
            team //= 2
        yield Candidate("resident", functools.partial(_build, problem, team, True))
    yield Candidate("stepped", functools.partial(_build, problem, widest, False))
