"""The provider keeps no more of a model's weights than a `Session` does."""

import sys

import numpy as np
import onnx
import pytest

from tests.ort.launching import python
from tests.ort.sessions import model

SIDE, LAYERS = 4096, 9  # 576 MiB
PROGRAM = """
import re, sys, numpy as np, onnxruntime, anygpu, anygpu.ort

x = np.ones((1, 4096), np.float32)
if sys.argv[1] == "session":
    (y,) = (kept := anygpu.Session("model.onnx")).run({"x0": x}).values()
else:
    anygpu.ort.register()
    kept = onnxruntime.InferenceSession("model.onnx", providers=["AnyGpuExecutionProvider"])
    (y,) = kept.run(None, {"x0": x})
assert (y == 362880).all()
print(int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10)
"""


@pytest.mark.models
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("external", [False, True])
def test_large_files_are_not_copied(external, tmp_path):
    body = " ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(LAYERS))
    ends = f"(float[1, {SIDE}] x0) => (float[1, {SIDE}] x{LAYERS})"
    proto = onnx.load_from_string(model(f"layers {ends} {{ {body} }}"))
    for n in range(LAYERS):
        weight = np.eye(SIDE, dtype=np.float32) * (n + 1)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{n}"))
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=external)
    results = [python("-c", PROGRAM, way, cwd=tmp_path) for way in ("session", "provider")]
    for path in tmp_path.iterdir():
        path.unlink()
    assert not any(x.returncode for x in results), [x.stderr for x in results]
    assert int(results[1].stdout) < int(results[0].stdout) + 200
