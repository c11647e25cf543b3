"""Serving a program that asks ONNX Runtime for DirectML, without changing the program."""

import dataclasses
import os

from anygpu.ort.inheritance import Settings
from anygpu.ort.startup import sitecustomize


def intercept(all: bool = False) -> None:
    """Offer `DmlExecutionProvider` from now on, and run the sessions that ask for it.

    With `all`, also run the sessions that ask only for the CPU or CUDA, or for nothing. This may
    come before or after importing `onnxruntime`, and Python processes started later inherit it.
    Sessions that exist stay as they are. A later call can add `all`, but cannot take it away.
    """
    settings = Settings.inherited()
    settings = dataclasses.replace(settings, all=settings.all or bool(all))
    os.environ.update(settings.variables())
    sitecustomize.watch(settings.encode())
