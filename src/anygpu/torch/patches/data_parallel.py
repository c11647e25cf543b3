"""`nn.DataParallel` would move a module off the CPU, and scatter inputs through CUDA's own code.

With our one device it runs the module where that is, and moves the inputs there.
"""

import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from anygpu.torch.patches.wrapping import around
from anygpu.torch.runtime import context, memory


def _device_type(usual: Callable[[], str | None]) -> str | None:
    return None if context.is_meant(found := usual()) else found


def _forward(usual: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if any(map(memory.is_ours, itertools.chain(model.parameters(), model.buffers()))):
        args, kwargs = tree_map_only(Tensor, lambda x: x.to(context.NAME), (args, kwargs))
    return usual(model, *args, **kwargs)


def _once(
    module: nn.Module,
    inputs: Any,
    device_ids: object = None,
    output_device: object = None,
    dim: int = 0,
    module_kwargs: dict[str, Any] | None = None,
) -> Any:
    inputs = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
    return nn.DataParallel(module)(*inputs, **module_kwargs or {})


def _data_parallel(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    is_ours = context.is_meant(torch._utils._get_available_device_type())
    return (_once if is_ours else usual)(*args, **kwargs)


def install() -> None:
    around(sys.modules[nn.DataParallel.__module__], "_get_available_device_type", _device_type)
    around(nn.parallel, "data_parallel", _data_parallel)
    around(nn.DataParallel, "forward", _forward)
