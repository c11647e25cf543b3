"""Patches an imported ONNX Runtime so that our provider stands in for DirectML's."""

import dataclasses
import importlib
import threading

from anygpu.ort.interception import InterceptSettings
from anygpu.ort.standin import bindings, counting, forks, memory, offers, sessions
from anygpu.ort.standin.state import STATE

_lock = threading.Lock()


def serve(encoded_settings: str) -> None:
    settings = InterceptSettings.decode(encoded_settings)
    classes = importlib.import_module("onnxruntime.capi.onnxruntime_inference_collection")
    with _lock:
        STATE.settings = dataclasses.replace(settings, all=settings.all or STATE.settings.all)
        if not STATE.patched:
            STATE.patched = True
            installed = offers.patch(classes.C)
            sessions.patch(classes, installed)
            memory.patch(classes)
            bindings.patch(classes)
            forks.patch(classes)
            if settings.tallies is not None:
                counting.patch(classes, settings.tallies)
