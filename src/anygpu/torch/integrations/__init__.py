"""Tells the libraries that list their devices by name about ours, each once it is imported.

Those that ask `torch.accelerator`, as accelerate, diffusers and peft do, need nothing.
"""

import functools
import importlib
import sys
import warnings

from anygpu.startup.sitecustomize import when_imported

# Their module, and the function of ours that takes it.
_PATCHES = {
    "bitsandbytes": "bitsandbytes.install",
    "kernels": "kernels.install",
    "lightning.fabric.connector": "lightning.install",
    "lightning.pytorch.trainer.connectors.accelerator_connector": "lightning.install",
    "lightning_fabric.connector": "lightning.install",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "lightning.install",
    "safetensors": "safetensors.install",
    "sentence_transformers.util": "sentence_transformers.install",
    "torchvision.ops": "torchvision.install",
    "transformers.pipelines.base": "transformers.pipelines",
    "transformers.quantizers.quantizer_bnb_4bit": "transformers.quantisers",
    "transformers.quantizers.quantizer_bnb_8bit": "transformers.quantisers",
    "transformers.trainer": "transformers.trainer",
    "transformers.training_args": "transformers.training_arguments",
}


def _apply(theirs: str, ours: str) -> None:
    """A release that has changed must still import."""
    module, function = ours.split(".")
    try:
        getattr(importlib.import_module(f"{__name__}.{module}"), function)(sys.modules[theirs])
    except Exception as error:
        warnings.warn(f"{theirs} may not find the anygpu device: {error!r}", stacklevel=2)


def install() -> None:
    for theirs, ours in _PATCHES.items():
        when_imported(theirs, functools.partial(_apply, theirs, ours))
