"""Applies the options of `anygpu exec` in a program that has imported `anygpu.torch`."""

import atexit

from anygpu.cli import torch_tally
from anygpu.ort.interception import InterceptSettings
from anygpu.torch import as_cuda
from anygpu.torch.eager import fallback
from anygpu.torch.runtime import context


def _save(folder: str) -> None:
    if context.is_open():
        info = context.info()
        torch_tally.save(folder, f"{info.id} ({info.name})", fallback.fallbacks())


def serve(encoded_settings: str) -> None:
    settings = InterceptSettings.decode(encoded_settings)
    if "device" in settings.defaults:
        context.default_to(settings.defaults["device"])
    if settings.all:
        as_cuda.install()
    if settings.tallies is not None:
        atexit.register(_save, settings.tallies)
