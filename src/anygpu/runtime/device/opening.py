"""Opens each device once, as the examination before its first use has found it."""

import functools
import os
import re
import threading
import warnings
from collections.abc import Collection
from typing import NamedTuple, TypeAlias

from anygpu.backends import cache, crashes, precompiled, slang
from anygpu.backends.base import Backend, DeviceInfo, Feature
from anygpu.backends.precompiled import Folder, Location
from anygpu.backends.profiles import PROFILES, covers
from anygpu.backends.slangpy import adapter as slangpy
from anygpu.backends.vulkan import adapter as vulkan
from anygpu.backends.vulkan.backend import VulkanBackend
from anygpu.compiler.tuned import kernels_version
from anygpu.errors import CancelledError, DeviceError, FallbackWarning, InputError, MissingShader
from anygpu.kernels.registry import named
from anygpu.runtime.device.examination import Gpu, Open, Verdict, examine
from anygpu.runtime.device.self_test import Stalled
from anygpu.runtime.device.trust import Trust
from anygpu.runtime.queue import Queue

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
_opened: dict[tuple[str, Wishes], Gpu] = {}
_verdicts: dict[str, Verdict] = {}


def trusting(backend: Backend) -> Gpu:
    return (queue := Queue(backend)), Trust(queue)


def on_vulkan(adapter: vulkan.Adapter, wished: Wishes, unused: frozenset[Feature]) -> Gpu:
    """With precompiled shaders, in the first profile whose meta-commands pass on the device."""
    _, folder, is_low, limit = wished
    without = wished.without | unused
    opened = functools.partial(VulkanBackend, adapter, without, is_low=is_low, memory_limit=limit)
    for name, profile in PROFILES.items():
        if folder and name in folder.profiles and covers(adapter.capabilities(without), profile):
            backend = opened(folder, profile)
            queue, trust = trusting(backend)
            if all(trust(named(metacommand)) for metacommand in folder.profiles[name]):
                return queue, trust
            backend.close()
    return trusting(opened())


def _open(adapter: Adapter, wished: Wishes, unused: frozenset[Feature]) -> Gpu:
    if isinstance(adapter, slangpy.Adapter):
        return trusting(adapter.open(wished.without | unused, wished.is_low, wished.memory_limit))
    return on_vulkan(adapter, wished, unused)


def _key(info: DeviceInfo, wished: Wishes) -> str:
    parts = info, sorted(wished.without), bool(wished.shaders), kernels_version()
    return cache.key_of("examination", *parts)


def _verdict(info: DeviceInfo, wished: Wishes, open: Open) -> tuple[Verdict, Gpu | None]:
    """With the device, if it had to be opened. Errors are not remembered, as they may be mended."""
    key, gpu = _key(info, wished), None
    if key in _verdicts:
        return _verdicts[key], None
    if (verdict := Verdict.load(key)) is None:
        try:
            verdict, gpu = examine(open)
        except (CancelledError, MissingShader):
            raise
        except Stalled as error:  # to find that out again would take this process as long
            return _verdicts.setdefault(key, Verdict(str(error))), None
        except Exception as error:
            return Verdict(str(error).strip() or type(error).__name__), None
        verdict.store(key)
    _verdicts[key] = verdict
    if verdict.broken:
        names = " and ".join(sorted(verdict.broken))
        message = f"{info.name} fails its self-test with {names}, so it runs without"
        warnings.warn(message, FallbackWarning, stacklevel=2)
    return verdict, gpu


def _calibrated(gpu: Gpu, verdict: Verdict) -> Gpu:
    if verdict.speeds is not None:
        backend = gpu[0].backend
        backend.capabilities = verdict.speeds.applied_to(backend.capabilities)
    return gpu


def shared(adapter: Adapter, wished: Wishes) -> Gpu:
    """A device is opened once, and stays open, so that all who name it share its memory.

    One that has been lost is opened anew.
    """
    with _lock:
        key = (adapter.info.id, wished)
        is_lost = key in _opened and _opened[key][0].backend.is_lost
        if is_lost or key not in _opened:
            verdict = _verdicts.get(_key(adapter.info, wished), Verdict())
            with crashes.watching(adapter.info):
                if is_lost and isinstance(adapter, slangpy.Adapter):
                    adapter.forget_device()
                _opened[key] = _calibrated(_open(adapter, wished, verdict.broken), verdict)
        return _opened[key]


def adopted(info: DeviceInfo, wished: Wishes, open: Open) -> Gpu:
    """An application's device, which is not shared. A failure leaves nothing of ours on it."""
    backends: list[Backend] = []

    def noting(unused: frozenset[Feature]) -> Gpu:
        backends.append((gpu := open(unused))[0].backend)
        return gpu

    try:
        with _lock:
            verdict, gpu = _verdict(info, wished, noting)
        if verdict.fault:
            raise DeviceError(f"{info.name} fails its self-test: {verdict.fault}")
        return _calibrated(gpu or noting(verdict.broken), verdict)
    except BaseException:
        for backend in backends:
            backend.close()
        raise


def crash_of(info: DeviceInfo) -> str | None:
    """Why the device is avoided, if opening it has ended an earlier process."""
    return crashes.reason_to_avoid(f"{info.id} ({info.name})", info)


def fault(adapter: Adapter, wished: Wishes) -> str | None:
    """Why the device cannot be used, if it cannot. Raises MissingShader if nothing could run."""
    if wished.shaders is None and slang.library_path() is None:
        raise MissingShader(slang.NO_COMPILER)
    info = adapter.info
    with _lock:
        if (verdict := _verdicts.get(_key(info, wished))) is None:
            if crash := crash_of(info):
                return crash
            with crashes.watching(info):
                verdict, gpu = _verdict(info, wished, functools.partial(_open, adapter, wished))
            if gpu is not None and not verdict.fault:
                _opened.setdefault((info.id, wished), _calibrated(gpu, verdict))
    if verdict.fault:
        return f"{info.id} ({info.name}) fails its self-test: {verdict.fault}"
    return None
