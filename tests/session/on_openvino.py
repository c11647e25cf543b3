"""Run by test_npu.py in a process of its own. Prints what the OpenVINO plug-in did, as JSON."""

import json
import warnings

import numpy as np
import onnx

import anygpu

HEADER = '<ir_version: 10, opset_import: ["": 18]>'
WHOLE = "g (float[n, 3, 2, 2] x) => (float[n, 3, 2, 2] y) { y = Neg(x) }"
# OpenVINO has no determinant.
PART = "g (float[2, 2] x) => (float y) { z = Neg(x) y = Det(z) }"


def session(graph, **arguments):
    return anygpu.Session(onnx.parser.parse_model(f"{HEADER} {graph}"), "npu:cpu", **arguments)


whole = session(WHOLE, fallback=False, batch=1, images=anygpu.ImageFormat(range=(0, 255)))
facts = {"negated": whole.run({"x": np.full((5, 5), 7, np.uint8)})["y"].ravel().tolist()}
facts["providers"], facts["device"] = (
    whole._supervisor.runner().interpreter._session.providers(),
    whole.report().device,
)

with warnings.catch_warnings(record=True) as caught:
    part = session(PART)
    facts["determinant"] = float(part.run({"x": np.float32([[1, 2], [3, 4]])})["y"])
facts["fallbacks"] = [fallback.op for fallback in part.report().fallbacks]
facts["warnings"] = [warning.category.__name__ for warning in caught]
try:
    session(PART, fallback=False)
except anygpu.UnsupportedError as error:
    facts["refusal"] = str(error)
print(json.dumps(facts))
