"""A product with few rows takes over the normalisation before it and the product that gates it."""

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.kernels.matrix import fragment
from tests.checking import assert_close, check, kernels, random


def weights(x, *shape, seed=0):
    return x.graph.constant(random(*shape, seed=seed) / np.sqrt(shape[0]), x.dtype)


def gated(x, stored=lambda weights: weights):
    normal = ops.rms_norm(x, weights(x, 1, 168))
    gate, up = (normal @ stored(weights(x, 168, 46, seed=seed)) for seed in (1, 2))
    return gate * ops.sigmoid(gate) * up


def test_a_gated_layer_is_one_kernel(any_device):
    x = random(1, 1, 168, dtype="float16") * 500
    dispatches = check(any_device, lambda x: gated(x, fragment.packed), x)
    assert kernels(dispatches) == ["vector_product"]


def test_many_rows_keep_their_own_kernels(device):
    graph = anygpu.Graph()
    outputs = {"y": gated(graph.input("x", ("batch", "length", 168)))}
    program, reference = (x.compile(graph, outputs) for x in (device, anygpu.Device("cpu")))
    for batch, length, count in ((1, 7, 3), (1, 1, 1), (3, 1, 1), (2, 3, 3)):
        inputs = {"x": random(batch, length, 168)}
        outcome = program.execute(inputs, {}, (), {})
        assert_close(outcome.outputs["y"], reference.run(inputs)["y"])
        assert len(outcome.dispatches) == count


def test_each_reader_repeats_a_layer_norm(any_device):
    def layer(x):
        normal = ops.layer_norm(x, weights(x, 1, 1100), weights(x, 1, 1100, seed=1))
        return normal @ weights(x, 1100, 9), normal @ weights(x, 1100, 12)

    dispatches = check(any_device, layer, random(2, 1100) + 5, tolerance=1e-4)
    assert kernels(dispatches) == ["vector_product"] * 2


def _also_a_residual(x):
    normal = ops.rms_norm(x)
    return normal @ weights(x, 4, 4) + normal


KEPT_APART = {
    "the norm is an output": lambda x: (ops.rms_norm(x), ops.rms_norm(x) @ weights(x, 4, 8)),
    "the norm is also a residual": _also_a_residual,
    "the norm is of columns": lambda x: ops.rms_norm(x, axes=0) @ weights(x, 4, 8),
    "the norm is transposed": lambda x: ops.transpose(ops.rms_norm(x)) @ weights(x, 4, 8),
    "the norm is the weights": lambda x: x @ ops.rms_norm(x),
    "the gate is transposed": lambda x: (
        ops.transpose(x @ weights(x, 4, 4)) * (x @ weights(x, 4, 4, seed=1))
    ),
    "the gate has other rows": lambda x: (x @ weights(x, 4, 4)) * (x[::-1] @ weights(x, 4, 4)),
}


@pytest.mark.parametrize("name", KEPT_APART)
def test_what_must_stay_apart(device, name):
    assert len(check(device, KEPT_APART[name], random(4, 4))) == 2


@pytest.mark.parametrize(("blocks", "products"), [((32, 32, 32), 1), ((32, 16, 32), 3)])
@pytest.mark.parametrize("rows", [1, 9])
def test_projections_that_are_quantised_alike_are_merged(device, blocks, products, rows):
    def projection(x, columns, block):
        generator, constant = np.random.default_rng(columns), x.graph.constant
        words = constant(generator.integers(0, 2**32, (columns, 12), np.uint32))
        zeros = constant(generator.integers(0, 16, (columns, 96 // block), np.uint32))
        scales = constant(random(columns, 96 // block))
        codes = ops.unpack_bits(words, 4)
        return x @ ops.transpose(ops.dequantize(codes, scales, zeros, block=(block,)))

    def layer(x):
        return [projection(x, *sizes) for sizes in zip((64, 48, 56), blocks, strict=True)]

    found = kernels(check(device, layer, random(rows, 96)))
    assert sum(name.endswith("product") for name in found) == products
    assert len(found) <= 4
