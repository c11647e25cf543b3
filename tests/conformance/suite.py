"""The numeric set: ONNX's node tests whose inputs and outputs are all tensors of our types."""

import functools
import math
import os
import pickle
import tomllib
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from anygpu.ir import dtypes
from anygpu.onnx import backend

ROOT = Path(__file__).parents[2]
VERSION = [int(part) for part in onnx.__version__.split(".")[:2]]
_TYPES = {helper.np_dtype_to_tensor_dtype(dtype) for dtype in dtypes.ALL - {dtypes.float64}}


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: list[np.ndarray]
    expected: list[np.ndarray]
    rtol: float
    atol: float

    def run(self, device):
        return backend.run_model(self.model, self.inputs, device, fallback=False)

    def compare(self, results, expected):
        Runner.assert_similar_outputs(expected, results, self.rtol, self.atol)
        for result, right in zip(results, expected, strict=True):
            if right.dtype not in dtypes.FLOATS:  # ONNX lets large integers be a little off
                np.testing.assert_array_equal(result, right)


@dataclass(frozen=True)
class Remaining:
    """Why a case does not pass. remaining.toml explains the kinds."""

    kind: str
    reason: str


def _arrays(items):
    return [
        numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
        for x in items
    ]


def _generate():
    with warnings.catch_warnings(action="ignore"):
        tests = load_model_tests(kind="node")
    for test in tests:
        graph = test.model.graph
        if all(x.type.tensor_type.elem_type in _TYPES for x in (*graph.input, *graph.output)):
            (data,) = test.data_sets
            name = test.name.removeprefix("test_")
            yield Case(name, test.model, *map(_arrays, data), test.rtol, test.atol)


@functools.cache
def cases() -> dict[str, Case]:
    """ONNX takes 20 s to generate them, which every collection of the tests would pay."""
    key = zlib.crc32(np.__version__.encode() + Path(__file__).read_bytes())
    path = ROOT / ".pytest_cache" / f"onnx-{onnx.__version__}-{key:08x}.pickle"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(list(_generate())))
        partial.replace(path)
    return {case.name: case for case in pickle.loads(path.read_bytes())}


@functools.cache
def remaining() -> dict[str, Remaining]:
    text = Path(__file__).with_name("remaining.toml").read_text(encoding="utf-8")
    return {
        name: Remaining(kind, " ".join(group["reason"].split()))
        for kind, groups in tomllib.loads(text).items()
        for group in groups
        if group.get("since", VERSION) <= VERSION < group.get("before", [math.inf])
        for name in group["cases"]
    }
