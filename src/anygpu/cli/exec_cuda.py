"""Adds the device to a program under `anygpu exec --all`, as soon as it imports PyTorch."""

import importlib


def serve(encoded_settings: str) -> None:
    """Once that import has ended, `exec_torch` has the device stand in for CUDA."""
    importlib.import_module("anygpu.torch")
