"""Times PyTorch's everyday jobs on anygpu's device, beside CUDA's eager mode.

Each runs in a process of its own. They load together, and are then timed one by one.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.models import relative_error
from benchmarks.pytorch.further_jobs import FURTHER_JOBS
from benchmarks.pytorch.jobs import JOBS, NEW_LENGTHS, UNCOMPARED, Setting, Step
from benchmarks.timing import timed

_SIDES = ("cuda", "eager", "compiled")
_WARM_UP, _WARM_UP_OF_NEW_LENGTHS = 3, 20
_FEWEST, _MOST, _SECONDS = 5, 15, 1.0


class Figures(NamedTuple):
    result: Any  # of the first step
    first: float  # seconds
    times: list[float]
    memory: int  # the most that was reserved
    profile: str


def _profile(step: Step, device: str) -> str:
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(
        activities=[kinds.CPU, kinds.CUDA if device == "cuda" else kinds.PrivateUse1],
        record_shapes=True,
    ) as profile:
        step()
    events = profile.key_averages(group_by_input_shape=True)
    lines = (
        f"{x.self_device_time_total:9.0f} {x.self_cpu_time_total:9.0f} {x.count:5} {x.key[:70]} "
        + f"{x.input_shapes or ''}"[:120]
        for x in sorted(events, key=lambda x: -x.self_device_time_total)
    )
    return "\n".join(["device µs   host µs calls", *lines])


def _measure(name: str, side: str, options: argparse.Namespace, pipe: Any) -> Figures:
    device = "cuda" if side == "cuda" else "anygpu"
    if device == "anygpu":
        import anygpu.torch  # only here, since it would displace CUDA as PyTorch's accelerator

        anygpu.torch.use(options.device)
        anygpu.torch.allow_fallback(False)
    torch.set_num_threads(2)
    torch.backends.cuda.enable_cudnn_sdp(name not in NEW_LENGTHS)
    torch.manual_seed(0)
    compiled = torch.compile(backend="anygpu") if side == "compiled" else lambda x: x
    step = (JOBS | FURTHER_JOBS)[name](Setting(device, compiled, options.tiny))
    first, result = timed(step)
    for _ in range(_WARM_UP_OF_NEW_LENGTHS if name in NEW_LENGTHS else _WARM_UP):
        step()
    (torch.cuda if device == "cuda" else anygpu.torch).empty_cache()  # for the others
    pipe.send("ready")
    pipe.recv()
    for _ in range(2):  # these take the memory again, and raise the GPU's clock
        step()
    times, end = list[float](), time.perf_counter() + _SECONDS
    while len(times) < _FEWEST or (len(times) < _MOST and time.perf_counter() < end):
        times.append(timed(step)[0])
    if device == "cuda":
        memory = torch.cuda.max_memory_reserved()
    else:  # with the kernels' scratch memory, and nothing has been given back
        memory = anygpu.torch.device().memory_used
    profile = _profile(step, device) if options.profile else ""
    return Figures(result.float().numpy(), first, times, memory, profile)


def _child(name: str, side: str, options: argparse.Namespace, pipe: Connection) -> None:
    try:
        pipe.send(_measure(name, side, options, pipe))
    except Exception:
        pipe.send(traceback.format_exc(-4))


def _measured(options: argparse.Namespace) -> Iterator[tuple[str, str, Figures]]:
    context, children = multiprocessing.get_context("spawn"), {}
    for job in ((name, side) for name in options.jobs for side in options.sides):
        ours, theirs = context.Pipe()
        process = context.Process(target=_child, args=(*job, options, theirs), daemon=True)
        process.start()
        theirs.close()
        children[job] = process, ours
    deadline, replies = time.monotonic() + options.patience, {}
    for job, (process, pipe) in children.items():
        with contextlib.suppress(EOFError):
            if pipe.poll(max(deadline - time.monotonic(), 0)):
                replies[job] = pipe.recv()
            else:
                process.kill()
    for job, (_, pipe) in children.items():
        if (reply := replies.get(job, "it has ended, or not loaded in time")) == "ready":
            pipe.send("go")
            reply = pipe.recv()
        if isinstance(reply, Figures):
            yield *job, reply
        else:
            print(*job, reply, flush=True)


def _row(name: str, side: str, own: Figures, cuda: Figures) -> str:
    median, theirs = statistics.median(own.times), statistics.median(cuda.times)
    error = "" if name in UNCOMPARED else f"{relative_error(own.result, cuda.result):.0e}"
    times = f"{median * 1e3:.1f} ({max(own.times) * 1e3:.0f}) | {theirs * 1e3:.1f}"
    ratios = f"{median / theirs:.2f} | {own.memory / max(cuda.memory, 1):.2f}"
    return f"| {name}, {side} | {times} | {ratios} | {own.first:.1f} | {error} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.pytorch", description=__doc__)
    add = parser.add_argument
    add("--jobs", nargs="*", default=[*JOBS], choices=JOBS | FURTHER_JOBS)
    add("--sides", nargs="*", default=_SIDES, choices=_SIDES, help="the first is the baseline")
    add("--device", default="vulkan")
    add("--tiny", action="store_true", help="shrink the models, to try the jobs")
    add("--patience", type=float, default=3600, help="the seconds that loading may take")
    add("--profile", type=argparse.FileType("w"), help="write the device's time by operator here")
    options = parser.parse_args()
    profiles, options.profile = options.profile, bool(options.profile)

    print("| Job | Median (worst), ms | CUDA | Ratio | Memory | First step, s | Difference |")
    print("|---|--:|--:|--:|--:|--:|--:|", flush=True)
    baselines, ratios = dict[str, Figures](), dict[str, list[float]]()
    for name, side, own in _measured(options):
        if profiles:
            print(name, side, own.profile, sep="\n", file=profiles, flush=True)
        if side == options.sides[0]:
            baselines[name] = own
        if name in baselines and side != "cuda":
            print(_row(name, side, own, cuda := baselines[name]), flush=True)
            ratios.setdefault(side, []).append(np.median(own.times) / np.median(cuda.times))
    for side, found in ratios.items():
        print(f"\nGeometric mean, {side}: {statistics.geometric_mean(found):.2f}")
