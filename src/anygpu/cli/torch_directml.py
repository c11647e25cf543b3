"""What `import torch_directml` gives under `anygpu exec`: its functions, on our device."""

import functools
import os

import torch

from anygpu.backends.base import Feature
from anygpu.cli.torch_directml_layers import (
    apply_rotary_position_emb,
    mlp_llama,
    mlp_phi2,
    mlp_phi3,
    multi_head_attention,
    rmsnorm,
)
from anygpu.errors import DeviceError
from anygpu.ort import adapters
from anygpu.ort.interception import InterceptSettings
from anygpu.runtime.device import choice
from anygpu.torch.runtime import context, module

__all__ = [
    "PrivateUse1Module",
    "apply_rotary_position_emb",
    "default_device",
    "device",
    "device_count",
    "device_name",
    "disable_tiled_resources",
    "gpu_memory",
    "has_float64_support",
    "is_available",
    "mlp_llama",
    "mlp_phi2",
    "mlp_phi3",
    "multi_head_attention",
    "rmsnorm",
    "torch",
]

PrivateUse1Module = module


def _is_named_by_user() -> bool:
    """Programs name an adapter as a matter of course, so the user's choice goes before theirs."""
    return bool(
        InterceptSettings.inherited().defaults.get("device") or os.environ.get("ANYGPU_DEVICE")
    )


@functools.cache
def _adapters() -> list[adapters.AdapterChoice]:
    info = context.info()
    if not context.has_gpu():
        return []
    found = adapters.in_directml_order()
    while found and found[-1].is_software:
        found.pop()
    if _is_named_by_user() or all(each.device != info.id for each in found):
        return [adapters.AdapterChoice(info.name, info.id, is_software=False)]
    return found


def is_available() -> bool:
    return device_count() > 0


def device_count() -> int:
    return len(_adapters())


def device_name(device_id: int) -> str:
    """As in torch-directml, an adapter that does not exist has an empty name."""
    return _adapters()[device_id].name if 0 <= device_id < device_count() else ""


def default_device() -> int:
    """The adapter that the process has chosen, or else the one that anygpu would."""
    ids = [each.device for each in _adapters()]
    return ids.index(context.info().id) if context.info().id in ids else 0


def _name_of(device_id: int | None) -> str:
    if device_id is None or (device_id >= 0 and _is_named_by_user()):
        return context.info().id
    return adapters.device_for(device_id) or choice.CPU.id


def device(device_id: int | None = None) -> torch.device:
    """Choose the process's adapter. Whichever it is, PyTorch knows it by the index 0."""
    name = _name_of(device_id)
    if name != context.info().id:
        if context.is_open():
            raise DeviceError(
                f"cannot use adapter {device_id} ({device_name(device_id or 0)}): a process has "
                f"one device, and this one has chosen adapter {default_device()} "
                f"({context.info().name})"
            )
        context.use(name)
    context.current()
    return context.torch_device()


def has_float64_support(device_id: int | None = None) -> bool:
    adapter = choice.choose(_name_of(device_id))
    return adapter is None or Feature.FLOAT64 in adapter.info.features


def gpu_memory(device_id: int | None = None, mb_per_tile: int = 1) -> list[float]:
    """The MiB that tensors occupy. Programs add up a figure for each tile, and this is one tile."""
    is_chosen = device_id == 0 or _name_of(device_id) == context.info().id  # 0 is `device().index`
    return [module.memory_allocated() / 2**20 if is_chosen else 0.0]


def disable_tiled_resources(is_disabled: bool) -> None:
    """They are Direct3D's, and anygpu never uses them."""


if context.NAME == "privateuseone":
    context.on_other_index(device)
    vars(module).update(device_name=device_name, default_device=default_device)
