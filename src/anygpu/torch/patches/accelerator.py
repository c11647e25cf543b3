"""Answers `torch.accelerator`, whose own functions expect an allocator written in C++."""

from typing import Any

import torch

from anygpu.torch.dtypes import OURS
from anygpu.torch.runtime import context, module
from anygpu.torch.runtime.random import KEYS, Keys


def _nothing(*_: object) -> None:
    """There is no pinned memory to release, and no running total to reset."""


def _capability(index: int) -> dict[str, Any]:
    context.check_index(index)
    return {"supported_dtypes": set(OURS)}


def _default_generator(index: int) -> Keys:
    context.check_index(index)
    return KEYS


def install() -> None:
    # The public functions call these by name, so it is no matter who has imported them already.
    answers = {
        "setDeviceIndex": module.set_device,
        "getDeviceCapability": _capability,
        "getDefaultGenerator": _default_generator,
        "getStream": module.current_stream,
        "synchronizeDevice": module.synchronize,
        "isAllocatorInitialized": lambda: True,
        "getDeviceStats": module.memory_stats,
        "getMemoryInfo": module.mem_get_info,
        "resetPeakStats": module.reset_peak_memory_stats,
        "resetAccumulatedStats": _nothing,
        "emptyCache": module.empty_cache,
        "emptyHostCache": _nothing,
    }
    for name, answer in answers.items():
        setattr(torch._C, f"_accelerator_{name}", answer)
