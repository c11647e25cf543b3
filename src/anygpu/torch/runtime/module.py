"""The functions that PyTorch expects of a device, which it offers as `torch.anygpu`."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from anygpu.backends.base import Feature
from anygpu.errors import InputError, UnsupportedError
from anygpu.torch.runtime import context
from anygpu.torch.runtime.random import KEYS
from anygpu.torch.runtime.streams import Event as Event
from anygpu.torch.runtime.streams import Stream as Stream

Which: TypeAlias = torch.device | str | int | None

_initialized = True  # or a checkpoint would not restore the random state


def _check(which: Which) -> None:
    if which is not None and not isinstance(which, int):
        which = torch.device(which)
        if not context.is_meant(which):
            raise InputError(f"expected a device of the type {context.NAME}, but got {which}")
        which = which.index
    context.check_index(which)


def is_available() -> bool:
    """Whether there is a GPU. If not, the device works all the same, on the CPU."""
    return context.has_gpu()


def is_initialized() -> bool:
    return context.is_open()


def _is_in_bad_fork() -> bool:
    return context.is_forked()


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Which) -> None:
    _check(device)


class device(contextlib.nullcontext[None]):
    def __init__(self, device: Which) -> None:
        super().__init__()
        _check(device)


def get_device_name(device: Which = None) -> str:
    _check(device)
    return context.info().name


class _Properties(NamedTuple):
    name: str
    total_memory: int
    major: int = 8  # as on the first of CUDA's cards with bfloat16, which libraries tell by this
    minor: int = 0

    @property
    def multi_processor_count(self) -> int:
        """Only this opens the device, so a program can look at the rest before it chooses one."""
        capabilities = context.current().device.capabilities
        return 1 if capabilities is None else capabilities.cores


def get_device_properties(device: Which = None) -> _Properties:
    _check(device)
    return _Properties(context.info().name, context.info().memory)


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Without matrix units for it, kernels store bfloat16, and compute with it in float32."""
    return including_emulation or Feature.BFLOAT16_MATRIX in context.info().features


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def synchronize(device: Which = None) -> None:
    """Wait for all work, and raise an error that a kernel has found, such as a bad index."""
    _check(device)
    context.wait()


def current_stream(device: Which = None) -> Stream:
    _check(device)
    return Stream()


default_stream = current_stream


def set_stream(stream: torch.Stream) -> None:
    """All streams are the same one."""


def stream(stream: torch.Stream | None) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def empty_cache() -> None:
    """Return the memory that no tensor uses to the driver."""
    if context.is_open():
        here = context.current()
        here.stream.wait()
        here.stream.trim()
        here.pool.trim()
        if here.queue is not None:
            here.queue.backend.allocated()  # which frees what has been released


def _figure(device: Which, name: str) -> int:
    _check(device)
    return int(getattr(context.current().pool, name)) if context.is_open() else 0


def memory_allocated(device: Which = None) -> int:
    """The bytes that tensors occupy."""
    return _figure(device, "used")


def max_memory_allocated(device: Which = None) -> int:
    return _figure(device, "most_used")


def memory_reserved(device: Which = None) -> int:
    """The bytes that tensors occupy, or that are kept for later ones."""
    return _figure(device, "held")


def max_memory_reserved(device: Which = None) -> int:
    return _figure(device, "most_held")


def memory_stats(device: Which = None) -> dict[str, int]:
    """The four figures above, under CUDA's names."""
    return {
        "allocated_bytes.all.current": memory_allocated(device),
        "allocated_bytes.all.peak": max_memory_allocated(device),
        "reserved_bytes.all.current": memory_reserved(device),
        "reserved_bytes.all.peak": max_memory_reserved(device),
    }


def mem_get_info(device: Which = None) -> tuple[int, int]:
    """The bytes that this process has not taken from the driver, and the GPU's total."""
    _check(device)
    queue = context.current().queue
    if queue is None:
        raise UnsupportedError("there is no GPU whose memory could be measured")
    total = queue.backend.info.memory
    return max(total - queue.backend.allocated(), 0), total


def reset_peak_memory_stats(device: Which = None) -> None:
    _check(device)
    if context.is_open():
        context.current().pool.reset_peaks()


def manual_seed(seed: int) -> None:
    KEYS.manual_seed(seed)


def seed() -> None:
    KEYS.seed()


manual_seed_all, seed_all = manual_seed, seed


def initial_seed() -> int:
    return KEYS.initial_seed()


def get_rng_state(device: Which = None) -> Tensor:
    _check(device)
    return KEYS.get_state()


def set_rng_state(new_state: Tensor, device: Which = None) -> None:
    _check(device)
    KEYS.set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
