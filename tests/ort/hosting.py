"""Runs host.c, a program with no Python in it, on the ONNX Runtime of this Python's wheel."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

ROOT = Path(__file__).parents[2]
HEADERS = ROOT / ".cache/onnxruntime-headers/include/onnxruntime/core/session"
FOR_WINDOWS = ROOT / ".cache/windows/host.exe"  # which scripts/windows.py builds
RUNTIME = next(
    Path(onnxruntime.__file__).parent.glob(
        "capi/onnxruntime.dll" if sys.platform == "win32" else "capi/libonnxruntime.so*"
    ),
    None,
)


def built(folder):
    if sys.platform == "win32":
        return FOR_WINDOWS
    source, options = Path(__file__).with_name("host.c"), ["-O2", "-Wall", "-Werror", "-pthread"]
    subprocess.run(
        ["gcc", *options, "-I", HEADERS, source, "-o", folder / "host", "-ldl"], check=True
    )
    return folder / "host"


def _with_default_signals():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def run(host, library, model, feeds, folder, runs=1, **variables):
    """The finished process, and the bytes of the model's first output."""
    command = [host, RUNTIME, library, model, runs, output := folder / "output"]
    for number, (name, array) in enumerate(feeds.items()):
        np.ascontiguousarray(array).tofile(path := folder / f"input{number}")
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        command += [name, kind, path, ",".join(map(str, array.shape))]
    result = subprocess.run(
        [*map(str, command)],
        env=os.environ | {"ANYGPU_DEVICE": "vulkan"} | variables,
        preexec_fn=None if sys.platform == "win32" else _with_default_signals,
        capture_output=True,
        text=True,
        timeout=900,
    )
    return result, output.read_bytes() if result.returncode == 0 else None
