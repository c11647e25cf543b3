"""Products with few rows, in each order and encoding that weights are stored in."""

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.kernels.matrix import fragment, vector
from anygpu.kernels.problem import pack
from tests.checking import assert_close, check, kernels, random

LAYOUTS = {
    "depth innermost": lambda weights: pack(weights, (1, 0)),
    "columns innermost": lambda weights: pack(weights, (0, 1)),
    "fragments": fragment.packed,
}


def codes(*shape, dtype="uint8"):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def piece(dispatches):
    """The depths and columns that a thread takes at once, which show how the weights load."""
    (dispatch,) = dispatches
    name, variant = dispatch.kernel.split()
    assert name == "vector_product"
    return tuple(map(int, variant.split("/")[0].split("x")))


def layer(layout, weights):
    def function(x, residual):
        bias = x.graph.constant(random(weights.shape[1], dtype=weights.dtype))
        return ops.relu(x @ LAYOUTS[layout](x.graph.constant(weights)) + bias) + residual

    return function


@pytest.mark.parametrize(
    ("layout", "dtype", "rows", "columns", "expected"),
    [
        ("depth innermost", "float16", 1, 75, (8, None)),
        ("depth innermost", "float32", 3, 38, (4, None)),
        ("columns innermost", "float16", 2, 88, (4, 8)),
        ("columns innermost", "float32", 1, 44, (4, 4)),
        ("fragments", "float16", 1, 75, (8, 4)),
    ],
)
def test_each_layout_loads_whole_units(any_device, layout, dtype, rows, columns, expected):
    function = layer(layout, random(296, columns, dtype=dtype))
    arrays = random(rows, 296, dtype=dtype), random(rows, columns, dtype=dtype)
    depths, width = piece(check(any_device, function, *arrays, symbolic=(0,)))
    assert (depths, expected[1] and width) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_best_and_the_worst_tiling_in_several_steps(device, monkeypatch, layout):
    function = layer(layout, random(2120, 40, dtype="float16"))
    arrays = random(1, 2120, dtype="float16"), random(1, 40, dtype="float16")
    tilings, seen = vector.FewRows.tilings, set()
    monkeypatch.setattr(vector, "_MOST_LOADS", 2)
    for n in (0, -1):
        monkeypatch.setattr(vector.FewRows, "tilings", lambda *args, n=n: [tilings(*args)[n]])
        seen.add(check(device, function, *arrays)[0].kernel)
    assert len(seen) == 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sizes_that_allow_no_wide_loads(device, layout):
    function = layer(layout, random(37, 23, dtype="float16"))
    piece(check(device, function, random(2, 37, dtype="float16"), random(2, 23, dtype="float16")))


def test_batches_and_convolutions(device):
    def layers(a, b, image):
        filters = image.graph.constant(random(10, 4, 3, 3))
        return a @ ops.transpose(b, (0, 2, 1)), ops.conv(image, filters, padding=1, groups=2)

    dispatches = check(device, layers, random(5, 2, 24), random(5, 9, 24), random(1, 8, 2, 2))
    assert kernels(dispatches).count("vector_product") == 2


def test_an_infinite_weight_is_multiplied_once(device):
    weights = random(52, 8)
    weights[-1, 3] = np.inf
    piece(check(device, ops.matmul, random(1, 52), weights))


@pytest.mark.parametrize(("dtype", "block"), [("float16", 32), ("float32", 16)])
def test_int4_weights(any_device, dtype, block):
    words, shape = codes(45, 144).view(np.uint32), (45, 288 // block)

    def function(x):
        constant = x.graph.constant
        values = ops.cast(ops.unpack_bits(constant(words), 4), "uint8")
        scales, zeros = constant(random(*shape, dtype=dtype)), constant(codes(*shape) % 16)
        return x @ ops.transpose(ops.dequantize(values, scales, zeros, block=(block,)))

    assert piece(check(any_device, function, random(1, 288, dtype=dtype)))[0] == 32


@pytest.mark.parametrize("transposed", [False, True])
def test_int8_weights_with_a_scale_for_each_column(device, transposed):
    def function(x):
        values, scales = x.graph.constant(codes(80, 80, dtype="int8")), x.graph.constant(random(80))
        if transposed:
            return x @ ops.transpose(ops.dequantize(values, scales[:, None]))
        return x @ ops.dequantize(values, scales)

    assert piece(check(device, function, random(2, 80)))[not transposed] == 16


def test_one_program_serves_a_prompt_and_single_tokens(device):
    graph, weights = anygpu.Graph(), random(24, 20)
    y = graph.input("x", ("rows", 24)) @ graph.constant(weights)
    program = device.compile(graph, {"y": y})
    for rows in (9, 1, 4, 2, 0, 5):
        x = random(rows, 24)
        outcome = program.execute({"x": x}, {}, (), {})
        assert_close(outcome.outputs["y"], x @ weights)
        if rows:
            assert (kernels(outcome.dispatches) == ["vector_product"]) == (rows <= 4)
