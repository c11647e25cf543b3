"""Importing this adds "anygpu" to PyTorch, as a device and as a backend of `torch.compile`."""

from anygpu.torch import self_check

with self_check.if_untested():
    from anygpu.torch import registration
    from anygpu.torch.compile import backend
    from anygpu.torch.eager.fallback import allow_fallback, fallbacks
    from anygpu.torch.interop import device, from_torch, launch, to_torch
    from anygpu.torch.runtime.context import use
    from anygpu.torch.runtime.module import (
        empty_cache,
        is_available,
        max_memory_allocated,
        memory_allocated,
        memory_reserved,
        synchronize,
    )

    registration.register()
    backend.register()

__all__ = [
    "allow_fallback",
    "device",
    "empty_cache",
    "fallbacks",
    "from_torch",
    "is_available",
    "launch",
    "max_memory_allocated",
    "memory_allocated",
    "memory_reserved",
    "synchronize",
    "to_torch",
    "use",
]
