"""`nn.DataParallel` would move a module off the CPU, and scatter inputs through CUDA's own code.

With our one device it runs the module where that is, and moves the inputs there.
"""

import itertools
import sys
from collections.abc import Callable
from typing import Any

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


def install() -> None:
    around(sys.modules[nn.DataParallel.__module__], "_get_available_device_type", _device_type)
    around(nn.DataParallel, "forward", _forward)
