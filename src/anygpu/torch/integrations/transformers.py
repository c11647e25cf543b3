"""transformers asks accelerate for the device in some places, and tries its own list in others."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from anygpu.torch.patches.wrapping import around
from anygpu.torch.runtime import context, module


def training_arguments(theirs: ModuleType) -> None:
    """The batches go where accelerate says, so the model must too."""
    usual = theirs.TrainingArguments.device.fget

    def device(arguments: Any) -> Any:
        own, state = usual(arguments), arguments.distributed_state
        return context.torch_device() if state and context.is_meant(state.device) else own

    theirs.TrainingArguments.device = property(device, doc=usual.__doc__)
    around(theirs, "is_torch_bf16_gpu_available", lambda usual: context.has_gpu() or usual())


def _random_state_file(trainer: Any, folder: str) -> Path:
    return Path(folder, f"rng_state_anygpu_{trainer.args.process_index}.pth")


def _save_random_state(usual: Callable[..., None], trainer: Any, folder: str) -> None:
    usual(trainer, folder)
    if context.is_meant(trainer.args.device):
        torch.save(module.get_rng_state(), _random_state_file(trainer, folder))


def _load_random_state(usual: Callable[..., None], trainer: Any, folder: str | None) -> None:
    usual(trainer, folder)
    if folder is not None and (path := _random_state_file(trainer, folder)).exists():
        module.set_rng_state(torch.load(path, weights_only=True))


def trainer(theirs: ModuleType) -> None:
    """Without the device's random state, a resumed run would drop other elements."""
    around(theirs.Trainer, "_save_rng_state", _save_random_state)
    around(theirs.Trainer, "_load_rng_state", _load_random_state)


def _pipeline(
    usual: Callable[..., None], pipeline: Any, model: Any, *args: Any, **named: Any
) -> None:
    device, placed = named.get("device"), getattr(model, "hf_device_map", None)
    if placed:
        usual(pipeline, model, *args, **named)
        if context.is_meant(next(iter(placed.values()))):
            pipeline.device = context.torch_device()
        return
    is_open = device is None and not torch.cuda.is_available()
    if context.has_gpu() and (is_open or context.is_meant(device)):
        named["device"] = context.torch_device()
    usual(pipeline, model, *args, **named)


def pipelines(theirs: ModuleType) -> None:
    around(theirs.Pipeline, "__init__", _pipeline)


def _device_map(usual: Callable[..., Any], quantiser: Any, given: Any) -> Any:
    found = usual(quantiser, given)
    return {"": 0} if given is None and found == {"": "cpu"} and context.has_gpu() else found


def quantisers(theirs: ModuleType) -> None:
    for name in {"Bnb4BitHfQuantizer", "Bnb8BitHfQuantizer"} & {*vars(theirs)}:
        around(getattr(theirs, name), "update_device_map", _device_map)
