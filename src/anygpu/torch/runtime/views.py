"""The two operators that nearly every view ends in. Half of a model's calls are views.

PyTorch's own kernels can only be reached from Python by way of a list of boxed arguments, which
costs more than all the rest. So they are left only the calls that are new or unusual.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anygpu.torch.runtime import memory

aten = torch.ops.aten

_MOST_REMEMBERED = 4096

_as_strided: Callable[..., Tensor] = memory.on_metadata(aten.as_strided.default)
_view = memory.on_metadata(aten.view.default)
# Its result is an inference tensor if the mode is on, where a view is one if its base is.
reinterpret: Callable[..., Tensor] = vars(torch._C._dynamo.guards)["_reinterpret_tensor"]
_is_inferring = torch.is_inference_mode_enabled
_viewed: dict[object, tuple[tuple[int, ...], tuple[int, ...]]] = {}


def as_strided(
    x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> Tensor:
    own = x.storage_offset()
    first = own if offset is None else offset
    if (
        len(shape) == len(strides)
        and min(first, *shape, *strides, 0) == 0
        and (first + memory.reach(shape, strides)) * x.itemsize <= x.untyped_storage().nbytes()
        and x.is_inference() == _is_inferring()
    ):
        return reinterpret(x, tuple(shape), tuple(strides), first - own)
    return _as_strided(x, shape, strides, offset)


def view(x: Tensor, shape: Sequence[int]) -> Tensor:
    known = _viewed.get(key := (x.size(), x.stride(), *shape))
    if known is not None and x.is_inference() == _is_inferring():
        return reinterpret(x, *known, 0)
    result: Tensor = _view(x, shape)
    if len(_viewed) >= _MOST_REMEMBERED:
        _viewed.clear()
    _viewed[key] = tuple(result.shape), result.stride()
    return result
