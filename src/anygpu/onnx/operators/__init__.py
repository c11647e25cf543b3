"""The ONNX operators, one module a family. Importing them fills the registry."""

from anygpu.onnx.operators import (
    activations,
    arithmetic,
    attention,
    convolution,
    creation,
    indexing,
    matrix,
    norms,
    pooling,
    random,
    reductions,
    resize,
    shapes,
)

__all__ = [
    "activations",
    "arithmetic",
    "attention",
    "convolution",
    "creation",
    "indexing",
    "matrix",
    "norms",
    "pooling",
    "random",
    "reductions",
    "resize",
    "shapes",
]
