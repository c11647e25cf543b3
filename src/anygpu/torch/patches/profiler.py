"""Gives `torch.profiler` the device's times, which it would ask of a plugin written in C++.

Each launch leaves a numbered event on the host's timeline, by which its dispatches are matched to
their operator. Their durations are measured by the GPU, and each is shown as early as it could
have started.
"""

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._C._autograd import DeviceType
from torch.autograd import profiler
from torch.autograd.profiler_util import FunctionEvent
from torch.profiler import ProfilerActivity

from anygpu.runtime.stream import Stream
from anygpu.torch.patches.wrapping import around
from anygpu.torch.runtime import context

_LAUNCH = "anygpuLaunch"


class _Launches:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.are_shown = False
        self._kernels: dict[str, Sequence[tuple[str, float]]] = {}

    def observe(self) -> Callable[[Sequence[tuple[str, float]]], None]:
        self._kernels[name := f"{_LAUNCH} {len(self._kernels)}"] = ()
        with torch._C._profiler._RecordFunctionFast(name):
            return functools.partial(self._kernels.__setitem__, name)

    def timeline(self, starts: Mapping[str, float]) -> Iterator[tuple[str, str, float, float]]:
        """Each dispatch's launch, kernel, start and duration, in microseconds."""
        end = 0.0
        for launch, kernels in self._kernels.items():
            for kernel, seconds in kernels if launch in starts else ():
                start = max(end, starts[launch])
                end = start + seconds * 1e6
                yield launch, kernel, start, end - start


def _launches(profile: Any) -> _Launches | None:
    return getattr(profile, "_anygpu_launches", None)


def _supported(usual: Callable[[], set[Any]]) -> set[Any]:
    return usual() | {ProfilerActivity.PrivateUse1} if context.is_open() else usual()


def _init(usual: Callable[..., None], profile: Any, *args: Any, **options: Any) -> None:
    if context.is_meant(options.get("use_device")):
        usual(profile, *args, **options | {"use_device": None, "use_cpu": True})
        profile.use_device = context.NAME
    else:
        usual(profile, *args, **options)


def _start(usual: Callable[..., None], profile: Any) -> None:
    if profile.use_device == context.NAME and isinstance(
        stream := context.current().stream, Stream
    ):
        profile._anygpu_launches = launches = _Launches(stream)
        stream.observe(launches.observe)
    usual(profile)


def _stop(usual: Callable[..., Any], profile: Any, *error: Any) -> Any:
    if launches := _launches(profile):
        launches.stream.observe(None)
    return usual(profile, *error)  # which waits for the device


def _events(usual: Callable[..., None], profile: Any) -> None:
    usual(profile)
    if (launches := _launches(profile)) is None or launches.are_shown:
        return
    launches.are_shown, events = True, profile._function_events
    marks = {x.name: x for x in events if x.name.startswith(f"{_LAUNCH} ")}
    starts = {name: x.time_range.start for name, x in marks.items()}
    for launch, kernel, start, duration in launches.timeline(starts):
        mark = marks[launch]
        (mark.cpu_parent or mark).append_kernel(kernel, 0, duration)
        where = {"use_device": context.NAME, "device_type": DeviceType.PrivateUse1}
        event: Any = FunctionEvent
        events.append(event(mark.id, kernel, 0, start, start + duration, stack=[], **where))
    for mark in marks.values():
        mark.name = mark.trace_name = _LAUNCH


def _export(usual: Callable[..., Any], profile: Any, path: str, *args: Any, **options: Any) -> None:
    usual(profile, path, *args, **options)
    if (launches := _launches(profile)) is None:
        return
    trace = json.loads(Path(path).read_bytes())
    events = trace["traceEvents"]
    marks = {x["name"]: x for x in events if x.get("name", "").startswith(f"{_LAUNCH} ")}
    track = {"ph": "X", "cat": "kernel", "pid": context.NAME, "tid": 0}
    for _, kernel, start, duration in launches.timeline({k: x["ts"] for k, x in marks.items()}):
        events.append({**track, "name": kernel, "ts": start, "dur": duration})
    for mark in marks.values():
        mark["name"] = _LAUNCH
    Path(path).write_text(json.dumps(trace), encoding="utf-8")


def install() -> None:
    around(torch.profiler.profiler, "supported_activities", _supported)
    around(profiler.profile, "__init__", _init)
    around(profiler.profile, "_start_trace", _start)
    around(profiler.profile, "__exit__", _stop)
    around(profiler.profile, "_ensure_function_events", _events)
    around(profiler.profile, "export_chrome_trace", _export)
