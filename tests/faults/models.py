"""Small models, with what they should give."""

import numpy as np
import onnx

from tests.checking import random

HEADER = '<ir_version: 10, opset_import: ["": 18]>'


def parse(text, **weights):
    model = onnx.parser.parse_model(f"{HEADER} {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in weights.items())
    return model


class Layers:
    """Two products, with a value in scratch between them."""

    def __init__(self, width=64, hidden=64, seed=0):
        self.width = width
        self.a = random(width, hidden, seed=seed) / np.float32(width**0.5)
        self.b = random(hidden, width, seed=seed + 1) / np.float32(hidden**0.5)
        self.model = parse(
            f"g (float[n, {width}] x) => (float[n, {width}] y) "
            "{ p = MatMul(x, a) r = Relu(p) y = MatMul(r, b) }",
            a=self.a,
            b=self.b,
        )

    def case(self, rows=8, seed=None):
        x = random(rows, self.width, seed=seed)
        return {"x": x}, np.maximum(x @ self.a, 0) @ self.b


SUM = parse(
    "g (float[n] x, float[n] before) => (float[n] y, float[n] after) "
    "{ after = Add(x, before) y = Mul(after, scale) }",
    scale=np.float32(2),
)
