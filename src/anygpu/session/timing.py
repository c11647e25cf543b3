"""Profiles and tunes the programs that a run of a model comes to."""

from collections.abc import Callable, Mapping
from typing import Any

from anygpu.errors import UnsupportedError
from anygpu.ir.sizes import Bindings
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.profile import DispatchTime, profile
from anygpu.runtime.program import Data, Program
from anygpu.runtime.rehearsal import Rehearsal
from anygpu.runtime.tune import tune
from anygpu.session import executors
from anygpu.session.destinations import NOWHERE
from anygpu.session.feeds import Feeds
from anygpu.session.report import Log
from anygpu.session.runner import Runner
from anygpu.session.state import State

# The programs of a run in their order, each with the arguments of its first turn.
Rehearsals = list[tuple[GpuProgram, Rehearsal]]


def rehearsals(runner: Runner, feeds: Feeds, inputs: Mapping[str, Any], state: State) -> Rehearsals:
    if not isinstance(runner.executor, executors.Flows):
        reason = runner.why_cpu or f"the session's device is the {runner.where[:3].upper()}"
        raise UnsupportedError(f"only a GPU's kernels can be timed, and {reason}")
    order: list[GpuProgram] = []
    first: dict[GpuProgram, Rehearsal] = {}

    def watch(program: Program, arguments: Mapping[str, Data], known: Bindings) -> None:
        assert isinstance(program, GpuProgram)
        order.append(program)
        if program not in first:
            first[program] = program.rehearsal(arguments, known)

    carried = state._keys(runner.loaded.model)
    job = executors.Job(feeds(state._completed(inputs, runner.device)), carried)
    runner.execute(runner.executor, job, NOWHERE, Log(runner.where, watch=watch))
    return [(program, first[program]) for program in order]


def profile_all(run: Rehearsals) -> list[DispatchTime]:
    times = {program: profile(x) for program, x in dict(run).items()}  # a loop's body only once
    return [dispatch for program, _ in run for dispatch in times[program]]


def tune_all(run: Rehearsals, progress: Callable[[int, int], None]) -> None:
    programs = dict(run)
    tune(list(programs.values()), progress)
    for program in programs:
        program.forget_plans()
