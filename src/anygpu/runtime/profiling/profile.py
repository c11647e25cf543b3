"""Where a run's time goes."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass

from anygpu import threads
from anygpu.compiler.work import work_of
from anygpu.runtime.profiling.capture import Capture, Trial

_SECONDS = 0.2


@dataclass(frozen=True)
class DispatchTime:
    """One dispatch, as a profile shows it. The passes of one kernel share its work equally."""

    kernel: str
    metacommand: bool
    nodes: tuple[str, ...]
    seconds: float  # with the barrier after it, and with nothing running beside it
    flops: int
    bytes: int  # if each were read or written once
    operands: str  # the type that it multiplies as matrices, or float32
    statistics: Mapping[str, float]  # the driver's own, such as registers and shared memory


def profile(capture: Capture) -> list[DispatchTime]:
    trial = Trial(capture, capture.queue.tuned.known)
    shaders = {step.launch.shader for step in trial.steps}
    # The driver compiles each again.
    with threads.in_parallel(capture.queue.backend.statistics, shaders) as found:
        statistics = dict(zip(shaders, found, strict=True))

    trial.warm_up()
    passes = collections.Counter(step.problem for step in trial.steps)
    times = []
    for step, seconds in zip(trial.steps, trial.each(_SECONDS), strict=True):
        works = [work_of(*trial.lowering.problems[n]) for n in (step.problem, *step.companions)]
        count = passes[step.problem]
        times.append(
            DispatchTime(
                kernel=step.info.kernel,
                metacommand=step.info.metacommand,
                nodes=step.info.nodes,
                seconds=seconds,
                flops=sum(work.operations for work in works) // count,
                bytes=sum(work.traffic for work in works) // count,
                operands=works[0].operands,
                statistics=statistics[step.launch.shader],
            )
        )
    return times
