"""Opens each device once, and has it pass a short test before its first use."""

import functools
import os
import re
import threading
from collections.abc import Collection
from typing import NamedTuple, TypeAlias

import numpy as np

from anygpu import ops
from anygpu.backends import cache, crashes, precompiled, slang
from anygpu.backends.base import Backend, DeviceInfo, Feature, Memory, Span
from anygpu.backends.precompiled import Folder, Location
from anygpu.backends.profiles import PROFILES, covers
from anygpu.backends.slangpy import adapter as slangpy
from anygpu.backends.vulkan import adapter as vulkan
from anygpu.backends.vulkan.backend import VulkanBackend
from anygpu.compiler.optimise import Options
from anygpu.errors import CompileError, DeviceError, InputError, MissingShader
from anygpu.ir.graph import Graph
from anygpu.kernels.registry import named
from anygpu.runtime.fence import FailedCheck
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.queue import Queue
from anygpu.runtime.trust import Trust
from anygpu.runtime.tuned import kernels_version

Adapter: TypeAlias = vulkan.Adapter | slangpy.Adapter

_LEAST_MEMORY = 1 << 20  # less would fail the self-test, and was probably meant in another unit


class Wishes(NamedTuple):
    """How a device is to be opened."""

    without: frozenset[Feature]
    shaders: Folder | None
    is_low: bool  # of its priority
    memory_limit: int | None  # bytes


def _is_low(priority: str | None) -> bool:
    source, word = "priority", priority
    if word is None:
        source, word = "ANYGPU_PRIORITY", os.environ.get("ANYGPU_PRIORITY", "").strip() or "normal"
    if not isinstance(word, str) or word.lower() not in ("normal", "low"):
        raise InputError(f"{source} must be 'normal' or 'low', not {word!r}")
    return word.lower() == "low"


def _bytes_of(limit: int | str | None) -> int | None:
    source = "memory_limit"
    if limit is None:
        source, limit = "ANYGPU_MEMORY_LIMIT", os.environ.get("ANYGPU_MEMORY_LIMIT", "").strip()
        if not limit:
            return None
    size = 0
    if match := re.fullmatch(r"(\d+\.?\d*) *(?:([KMG])(?:I?B)?)?", f"{limit}".upper(), re.ASCII):
        size = int(float(match[1]) * 1024 ** " KMG".index(match[2] or " "))
    if size < _LEAST_MEMORY:
        raise InputError(
            f"{source} must be at least 1M, in bytes or like '512M' or '1.5G', not {limit!r}"
        )
    return size


def wishes(
    without: Collection[str] = (),
    shaders: Location | None = None,
    priority: str | None = None,
    memory_limit: int | str | None = None,
) -> Wishes:
    """The caller's, together with the environment's."""
    names = [*without, *os.environ.get("ANYGPU_WITHOUT", "").replace(",", " ").split()]
    if unknown := set(names) - set(Feature):
        raise InputError(f"unknown features {sorted(unknown)}; they are {', '.join(Feature)}")
    features, folder = frozenset(map(Feature, names)), precompiled.opened(shaders)
    return Wishes(features, folder, _is_low(priority), _bytes_of(memory_limit))


_lock = threading.RLock()
_opened: dict[tuple[str, Wishes], tuple[Queue, Trust]] = {}
_passed: set[str] = set()


def trusting(backend: Backend) -> tuple[Queue, Trust]:
    return (queue := Queue(backend)), Trust(queue)


def on_vulkan(adapter: vulkan.Adapter, wished: Wishes) -> tuple[Queue, Trust]:
    """With precompiled shaders, in the first profile whose meta-commands the device gets right."""
    without, folder, is_low, limit = wished
    opened = functools.partial(VulkanBackend, adapter, without, is_low=is_low, memory_limit=limit)
    for name, profile in PROFILES.items():
        if folder and name in folder.profiles and covers(adapter.capabilities(without), profile):
            backend = opened(folder, profile)
            queue, trust = trusting(backend)
            if all(trust(named(metacommand)) for metacommand in folder.profiles[name]):
                return queue, trust
            backend.close()
    return trusting(opened())


def shared(adapter: Adapter, wished: Wishes) -> tuple[Queue, Trust]:
    """A device is opened once, and stays open, so that all who name it share its memory.

    One that has been lost is opened anew.
    """
    with _lock:
        key = (adapter.info.id, wished)
        is_lost = key in _opened and _opened[key][0].backend.is_lost
        if is_lost or key not in _opened:
            with crashes.watching(adapter.info):
                if isinstance(adapter, slangpy.Adapter):
                    if is_lost:
                        adapter.forget_device()
                    backend = adapter.open(wished.without, wished.is_low, wished.memory_limit)
                    _opened[key] = trusting(backend)
                else:
                    _opened[key] = on_vulkan(adapter, wished)
        return _opened[key]


def self_test(queue: Queue) -> str:
    """What the device gets wrong, if anything. The sums are exact, so nothing is tolerated.

    It takes a copy at an odd offset, constants and parameters, shared memory, a barrier between
    two kernels, narrow stores and a wait.
    """
    data = np.arange(251, dtype=np.uint8)
    span = Span(queue.backend.allocate(data.size + 1, Memory.DEVICE), 1, data.size)
    queue.upload([(data, span)])
    if not np.array_equal(queue.download(span), data):
        return "a copy gave wrong bytes"

    graph = Graph()
    x = graph.input("x", ("rows", 1001), "float16")
    summed = ops.reduce_sum(x)
    outputs = {"y": x - summed, "z": x > summed}
    program = GpuProgram(queue, graph, outputs, {}, Options(metacommands=False), lambda _: False)
    for seed in range(2):  # the second run would show a stale result
        array = np.random.default_rng(seed).integers(-1, 2, (3, 1001)).astype(np.float16)
        results, total = program(x=array), array.sum(dtype=np.float32)
        for name, right in {"y": array - total, "z": array > total}.items():
            if not np.array_equal(np.asarray(results[name]), right):
                return "a kernel gave wrong results"
    return ""


def crash_of(info: DeviceInfo) -> str | None:
    """Why the device is avoided, if opening it has ended an earlier process."""
    return crashes.reason_to_avoid(f"{info.id} ({info.name})", info)


def fault(adapter: Adapter, wished: Wishes) -> str | None:
    """Why the device cannot be used, if it cannot. Results are cached; errors may be mended.

    Raises MissingShader if nothing could run on it.
    """
    if wished.shaders is None and slang.library_path() is None:
        raise MissingShader(slang.NO_COMPILER)
    info = adapter.info
    key = cache.key_of(
        "self-test", info, sorted(wished.without), bool(wished.shaders), kernels_version()
    )
    with _lock:
        if key in _passed:
            return None
        if crash := crash_of(info):
            return crash
        verdict = cache.load("verdicts", key)
        if verdict is None:
            try:
                with crashes.watching(info):
                    verdict = self_test(shared(adapter, wished)[0]).encode()
            except (CompileError, DeviceError, FailedCheck) as error:
                return f"{info.id} ({info.name}) fails its self-test: {str(error).strip()}"
            cache.store("verdicts", key, verdict)
        if verdict:
            return f"{info.id} ({info.name}) fails its self-test: {verdict.decode()}"
        _passed.add(key)
        return None
