"""Importing this adds the device "anygpu" to PyTorch, and the backend "anygpu" to `torch.compile`."""

from anygpu.torch import registration
from anygpu.torch.context import use
from anygpu.torch.fallback import allow_fallback, fallbacks
from anygpu.torch.module import (
    empty_cache,
    is_available,
    max_memory_allocated,
    memory_allocated,
    memory_reserved,
    synchronize,
)

registration.register()

__all__ = [
    "allow_fallback",
    "empty_cache",
    "fallbacks",
    "is_available",
    "max_memory_allocated",
    "memory_allocated",
    "memory_reserved",
    "synchronize",
    "use",
]
