"""Where the caller wants a run's outputs."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from anygpu.errors import InputError
from anygpu.images.delivery import packing_for
from anygpu.ir import dtypes
from anygpu.module.module import Key
from anygpu.runtime.device.device import Device
from anygpu.runtime.memory.tensor import Tensor, as_array


class Destinations(NamedTuple):
    tensors: Mapping[Key, Tensor | None]  # None asks for a new one
    pictures: Mapping[str, Any]


NOWHERE = Destinations({}, {})


def destinations_of(outputs: Mapping[str, Any], names: Collection[str]) -> Destinations:
    if not isinstance(outputs, Mapping):
        kind = type(outputs).__name__
        raise InputError(f"outputs maps names among {list(names)} to destinations, but is {kind}")
    tensors: dict[Key, Tensor | None] = {}
    pictures: dict[str, Any] = {}
    for name, destination in outputs.items():
        if name not in names:
            raise InputError(f"there is no output {name!r}; the model's outputs are {list(names)}")
        word = destination if isinstance(destination, str) else None
        if isinstance(destination, Tensor) or word == "tensor":
            tensors[name] = None if word else destination
        elif word != "array":
            packing_for(f"output {name!r}", destination)  # refuses what is no destination
            pictures[name] = destination
    return Destinations(tensors, pictures)


def as_tensor(name: str, result: Any, target: Tensor | None, device: Device) -> Tensor:
    """Most results are already in place. One from the host, or that is an input, is not."""
    if isinstance(result, Tensor) and (target is None or result is target):
        return result
    array = as_array(result)
    if not isinstance(array, np.ndarray) or array.dtype not in dtypes.ALL:
        raise InputError(f"output {name!r} is no tensor of numbers, so it cannot be a Tensor")
    if target is None:
        return device.tensor(array)
    if (array.dtype, array.shape) != (target.dtype, target.shape):
        needed = f"{array.dtype}{list(array.shape)}"
        raise InputError(f"output {name!r} needs a Tensor of {needed}, not {target!r}")
    target.write(array)
    return target
