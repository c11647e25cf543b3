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
    """One dispatch in a profile. A kernel with several passes splits its work equally among them.

    Attributes:
        kernel: The implementation and its variant, such as its tile size.
        metacommand: Whether it uses optional hardware, such as matrix units.
        nodes: The model's nodes that it computes.
        seconds: The median GPU time, including the barrier and the timestamp after it.
        flops: A multiply-add counts as two, and any element-wise function as one.
        bytes: Its operands and result, each counted once.
        operands: The type that it multiplies on matrix units, or float32.
        statistics: The driver's own figures, such as registers and shared memory. Empty without
            `VK_KHR_pipeline_executable_properties`.
    """

    kernel: str
    metacommand: bool
    nodes: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int
    operands: str
    statistics: Mapping[str, float]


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
