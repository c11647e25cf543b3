"""Where the provider's library hands over, in Python's own process or in one that hosts it."""

import ctypes
import functools
import sys

from anygpu import ending
from anygpu.ort import loader
from anygpu.ort.capi import callbacks
from anygpu.ort.capi.api import api, put
from anygpu.ort.provider.plugin import Plugin


def _end() -> None:
    callbacks.ignore_teardown()
    ending.stop_work()


@functools.cache
def _settle_into_host() -> None:
    """Python is never finalised there, so the C library's exit stands in for its own."""
    if sys.platform != "win32":  # which ends other threads before it tears libraries down
        function = ctypes.c_void_p(callbacks.callback(_end, has_status=False))
        ending.after_loading_native_code(lambda: loader.library().anygpu_at_exit(function))


@functools.cache
def _plugin(base: int) -> Plugin:
    """Python's ONNX Runtime and onnxruntime-genai's are two, even where they share a package."""
    return Plugin()


def create_factories(is_hosted: bool, base: int, factories: int, count: int) -> None:
    api.use(base)
    if is_hosted:
        _settle_into_host()
    put(factories, _plugin(base).factory)
    put(count, 1)
