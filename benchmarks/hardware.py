"""Describes the machine, and reads its memory and, where `pynvml` is installed, its GPU's clock."""

import contextlib
import os
import platform
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

PROCESS_BYTES = 2 << 30


def describe() -> dict[str, Any]:
    return {
        "system": platform.platform(),
        "python": platform.python_version(),
        "cpu": _cpu_name(),
        "cores": cores(),
        "gpu": _query(lambda nvml, gpu: nvml.nvmlDeviceGetName(gpu)),
        "driver": _query(lambda nvml, gpu: nvml.nvmlSystemGetDriverVersion()),
    }


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def room_for_processes() -> int:
    """Return how many processes may hold models at once."""
    if not hasattr(os, "sysconf"):
        return cores()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(1, min(4 * cores(), memory // PROCESS_BYTES))


def gpu_clock() -> int | None:
    """Return the first NVIDIA GPU's clock in MHz, if it can be read."""
    clock: int | None = _query(
        lambda nvml, gpu: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM)
    )
    return clock


def has_full_clock() -> bool:
    most = _query(lambda nvml, gpu: nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_SM))
    return most is not None and gpu_clock() == most


def resident_memory() -> int | None:
    """Return this process's, in bytes. Only Linux tells it."""
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return None


def gpu_memory() -> int | None:
    """Return the bytes that all processes use of the first NVIDIA GPU, if they can be read."""
    used: int | None = _query(lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used)
    if used is None:
        command = ["nvidia-smi", "-i", "0", "--query-gpu=memory.used", "--format=csv,noheader"]
        with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
            used = int(subprocess.check_output(command, timeout=10).partition(b" ")[0]) << 20
    return used


def _query(question: Callable[[Any, Any], Any]) -> Any:
    if (nvml := _nvml()) is None:
        return None
    try:
        return question(nvml, nvml.nvmlDeviceGetHandleByIndex(0))
    except nvml.NVMLError:
        return None


@cache
def _nvml() -> Any:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def _cpu_name() -> str:
    # platform.processor() gives only the architecture on Linux.
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor()
