"""Profiles and tunes the programs that a run of a model comes to."""

from collections.abc import Callable, Mapping
from typing import Any

from anygpu.errors import UnsupportedError
from anygpu.images.jobs import Job
from anygpu.module.expressions import Bindings
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.profiling.capture import Capture
from anygpu.runtime.profiling.profile import DispatchTime, profile
from anygpu.runtime.profiling.tune import tune
from anygpu.runtime.program import Data, Program
from anygpu.session.destinations import NOWHERE
from anygpu.session.feeds import Feeds
from anygpu.session.report import Log
from anygpu.session.runner import Runner
from anygpu.session.state import State


def captures(
    runner: Runner, feeds: Feeds, inputs: Mapping[str, Any], state: State
) -> list[Capture]:
    """The programs of a run in their order, each with the arguments of its first turn."""
    if runner.interpreter is None or runner.device._queue is None:
        reason = runner.why_cpu or f"the session's device is the {runner.where[:3].upper()}"
        raise UnsupportedError(f"only a GPU's kernels can be timed, and {reason}")
    order: list[Capture] = []
    first: dict[Program, Capture] = {}

    def watch(program: Program, arguments: Mapping[str, Data], known: Bindings) -> None:
        assert isinstance(program, GpuProgram)
        order.append(
            first.get(program) or first.setdefault(program, Capture(program, arguments, known))
        )

    state._check(runner.settings.model.interface)
    job = Job(feeds(state._completed(inputs, runner.device)), state._carried)
    runner.with_pictures(runner.interpreter, job, NOWHERE, Log(runner.where, watch=watch))
    return order


def profile_all(run: list[Capture]) -> list[DispatchTime]:
    times = {x: profile(x) for x in dict.fromkeys(run)}  # a loop's body only once
    return [dispatch for x in run for dispatch in times[x]]


def tune_all(run: list[Capture], progress: Callable[[int, int], None]) -> None:
    tune(distinct := list(dict.fromkeys(run)), progress)
    for capture in distinct:
        capture.program.forget_plans()
