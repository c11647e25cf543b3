"""One-node models, and their comparison with ONNX Runtime."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import anygpu
from tests.models.matching import on_cpu


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def uniform(low, high, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(low, high, shape).astype("float32")


def integers(low, high, *shape, dtype="int64", seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


@dataclass
class Fixed:
    """An input that is stored in the model. A bare list or number is one too."""

    array: np.ndarray


def _stored(item):
    if isinstance(item, Fixed):
        return item.array
    array = np.asarray(item)
    return array.astype("float32") if array.dtype == "float64" else array


def build(nodes, inputs, outputs, opset=21):
    """A model and its feeds. Every size of every array input is symbolic."""
    feeds = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [f"{name}_{i}" for i in range(x.ndim)]
        )
        for name, x in feeds.items()
    ]
    stored = [numpy_helper.from_array(_stored(x), n) for n, x in inputs.items() if n not in feeds]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    others = {node.domain for node in nodes} - {""}
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(name, 1) for name in others)]
    graph = helper.make_graph(nodes, "test", declared, results, stored)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


class Case:
    """`outputs` is a count, or a flag for each position. `reference` replaces ONNX Runtime."""

    def __init__(self, op, *inputs, outputs=1, opset=21, reference=False, atol=2e-5, **attributes):
        self.domain, _, self.op = op.rpartition(".")
        self.inputs = inputs
        self.attributes = {name.rstrip("_"): value for name, value in attributes.items()}
        self.outputs = outputs if isinstance(outputs, Sequence) else [True] * outputs
        self.opset, self.reference, self.atol = opset, reference, atol

    def build(self):
        names = ["" if x is None else f"x{i}" for i, x in enumerate(self.inputs)]
        results = [f"y{i}" if wanted else "" for i, wanted in enumerate(self.outputs)]
        node = helper.make_node(self.op, names, results, domain=self.domain, **self.attributes)
        inputs = {name: x for name, x in zip(names, self.inputs, strict=True) if name}
        return build([node], inputs, filter(None, results), self.opset)

    def expected(self, model, feeds):
        if self.reference:
            return ReferenceEvaluator(model).run(None, feeds)
        return list(on_cpu(model.SerializeToString())(feeds).values())

    def actual(self, session, feeds):
        return list(session.run(feeds).values())

    def compare(self, session, model, feeds):
        results = self.actual(session, feeds)
        for actual, expected in zip(results, self.expected(model, feeds), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if actual.dtype.kind == "f":
                rtol = 4e-3 if actual.dtype == "float16" else 1e-4
                np.testing.assert_allclose(actual, expected, rtol=rtol, atol=self.atol)
            elif self.atol >= 1:
                np.testing.assert_allclose(actual.astype(int), expected, atol=self.atol)
            else:
                np.testing.assert_array_equal(actual, expected)

    def check(self, device):
        model, feeds = self.build()
        self.compare(open_session(model, device), model, feeds)

    def run(self, device):
        return run(*self.build(), device)


def open_session(model, device):
    return anygpu.Session(model, device=device, fallback=False)


def run(model, feeds, device):
    return list(open_session(model, device).run(feeds).values())


def each(*cases):
    """Run the decorated test once for each case."""
    return pytest.mark.parametrize("case", cases, ids=[case.op for case in cases])
