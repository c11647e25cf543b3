"""Patches an imported ONNX Runtime so that our provider stands in for DirectML's."""

import importlib
import threading

from anygpu.ort.standin import bindings, counting, forks, memory, offers, selection, sessions
from anygpu.ort.standin.state import STATE

_lock = threading.Lock()


def serve(encoded_settings: str) -> None:
    classes = importlib.import_module("onnxruntime.capi.onnxruntime_inference_collection")
    with _lock:
        STATE.adopt(encoded_settings)
        if not STATE.patched:
            STATE.patched = True
            installed = offers.patch(classes.C)
            sessions.patch(classes, installed)
            selection.patch(classes.C)
            memory.patch(classes)
            bindings.patch(classes)
            forks.patch(classes)
            if STATE.settings.tallies is not None:
                counting.patch(classes, STATE.settings.tallies)
