"""ONNX's backend interface."""

import numpy as np
import pytest
from onnx import helper

import anygpu
from anygpu.onnx import backend
from tests.onnx.cases import Case, normal

X = normal(3, 4)


def test_inputs_and_outputs_go_by_position_or_by_name(device):
    model, _ = Case("TopK", X, [1], outputs=2).build()
    prepared = backend.prepare(model, device, fallback=False)
    for inputs in (X, [X], {"x0": X}):
        outputs = prepared.run(inputs)
        np.testing.assert_array_equal(outputs[0], X.max(1, keepdims=True))
        assert outputs["y1"] is outputs[1]
    with pytest.raises(anygpu.InputError, match=r"\['x0'\], but 2 were given"):
        prepared.run([X, X])


@pytest.mark.parametrize("spec", ["vulkan", "CPU"])
def test_one_node(spec):
    node = helper.make_node("Clip", ["x", "", "high"], ["y"])
    (y,) = backend.run_node(node, [X, np.float32(0.5)], spec, opset_version=13)
    np.testing.assert_array_equal(y, np.minimum(X, 0.5))


def test_what_it_supports():
    assert backend.supports_device("CPU") and backend.supports_device("vulkan")
    assert not backend.supports_device("abacus")
    model, _ = Case("com.example.Mystery", X).build()
    assert not backend.is_compatible(model, fallback=False)
    assert backend.is_compatible(Case("Relu", X).build()[0], fallback=False)
