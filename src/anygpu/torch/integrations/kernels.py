"""Hugging Face's `kernels` refuses a device that its hub has none for. transformers asks it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from anygpu.torch.patches.wrapping import around_everywhere
from anygpu.torch.runtime import context


def _kernelize(usual: Callable[..., Any], model: Any, **named: Any) -> Any:
    return model if context.is_meant(named.get("device")) else usual(model, **named)


def install(module: ModuleType) -> None:
    around_everywhere(module, "kernelize", _kernelize)
