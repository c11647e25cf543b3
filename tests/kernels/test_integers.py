"""Quantised products run on int8 kernels, exactly, and quantised weights stay packed."""

import numpy as np
import pytest

import anygpu
from anygpu import ops
from tests import tested
from tests.checking import check, kernels, random


def codes(*shape, dtype="uint8"):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def integer_kernel(device):
    if "cooperative-matrix" in device.info.features:
        return "cooperative_integer_product"
    return "dot_product" if "integer-dot-product" in device.info.features else "scalar_product"


MASKS = [(), ("cooperative-matrix",), ("cooperative-matrix", "integer-dot-product")]


@pytest.fixture(params=MASKS if tested.is_native() else MASKS[:1], ids=str)
def integer_device(request):
    return anygpu.Device(tested.name(), without=request.param)


@pytest.mark.parametrize(("dtype", "depth"), [("uint8", 272), ("int8", 37)])
def test_zero_points_for_rows_and_columns(integer_device, dtype, depth):
    arrays = [codes(*shape, dtype=dtype) for shape in ((75, depth), (depth, 44), (75,), (44,))]
    dispatches = check(integer_device, ops.matmul_integer, *arrays)
    assert integer_kernel(integer_device) in kernels(dispatches)


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(("channels", "groups"), [(32, 2), (3, 1), (12, 12)])
def test_convolutions_pad_with_the_zero_point(integer_device, constant, channels, groups):
    def layer(x, zero):
        weights, zeros = (
            x.graph.constant(codes(*s)) for s in ((12, channels // groups, 3, 3), (12,))
        )
        zero = x.graph.constant(np.uint8(3)) if constant else zero
        return ops.conv_integer(x, weights, zero, zeros, padding=1, stride=(1, 2), groups=groups)

    dispatches = check(integer_device, layer, codes(2, channels, 7, 6), np.array(200, np.uint8))
    assert ("depthwise" if groups == 12 else integer_kernel(integer_device)) in kernels(dispatches)


def test_dequantised_operands_are_multiplied_as_integers(device):
    def layers(x):
        constant = x.graph.constant
        x = ops.dequantize(x, constant(np.float32(0.1)), constant(np.uint8(120)))
        filters = ops.dequantize(
            constant(codes(8, 16, 1, 1, dtype="int8")), constant(random(8, 1, 1, 1))
        )
        weights = ops.dequantize(constant(codes(9, 16, dtype="int8")), constant(random(9, 1)))
        return ops.conv(x, filters), ops.move_axis(x, 1, -1) @ ops.transpose(weights)

    assert kernels(check(device, layers, codes(2, 16, 5, 3))).count(integer_kernel(device)) == 2


def test_a_scale_along_the_depth_stays_inside_the_sum(device):
    def layer(a, b, scale):
        return ops.dequantize(a, scale) @ ops.dequantize(b, scale[0])

    check(device, layer, codes(5, 16), codes(16, 16), random(16))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_int4_weights_stay_packed(any_device, dtype):
    words, scales = codes(72, 128).view(np.uint32), random(72, 8, dtype=dtype)

    def layer(x):
        values = ops.cast(ops.unpack_bits(x.graph.constant(words), 4), "uint8")
        zero = x.graph.constant(np.uint8(8))
        return x @ ops.transpose(
            ops.dequantize(values, x.graph.constant(scales), zero, block=(32,))
        )

    (dispatch,) = check(
        any_device,
        layer,
        random(9, 256, dtype=dtype),
        tolerance=4e-3 if dtype == "float16" else None,
    )
    assert dispatch.metacommand == (
        dtype == "float16" and "cooperative-matrix" in any_device.info.features
    )
    graph = anygpu.Graph()
    program = any_device.compile(graph, {"y": layer(graph.input("x", (9, 256), dtype))})
    assert program.persistent_size < 72 * 256


@pytest.mark.parametrize("rows", [0, "rows"])
def test_a_quantised_product_of_no_rows(device, rows):
    graph = anygpu.Graph()
    x = graph.input("x", (rows, 24), "uint8")
    zero, weights = graph.constant(np.uint8(3)), graph.constant(codes(24, 8))
    y = ops.matmul_integer(x, weights, zero, graph.constant(codes(8)))
    program = device.compile(graph, {"y": y})
    assert program(x=codes(0, 24))["y"].shape == (0, 8)


def test_a_quantised_product_of_no_depth_is_zero(device):
    def product(a, b):
        return ops.matmul_integer(a, b, a.graph.constant(np.uint8(3)))

    check(device, product, codes(5, 0), codes(0, 8))


NARROW_SUMS = {
    "sum": lambda x: ops.reduce_sum(x, -1),
    "product": lambda x: ops.reduce_prod(x | 1, -1),
    "tiles": lambda x: x @ ops.transpose(x),
    "one row": lambda x: x[:1] @ ops.transpose(x),
    "depthwise": lambda x: ops.conv(x[None], x[:, None, :9], groups=x.shape[0]),
}


@pytest.mark.parametrize("dtype", ["int8", "uint16"])
@pytest.mark.parametrize("name", NARROW_SUMS)
def test_a_narrow_sum_wraps_before_its_epilogue(device, name, dtype):
    x = np.random.default_rng(0).integers(0, 1 << 16, (12, 40)).astype(dtype)
    check(device, lambda x: NARROW_SUMS[name](x) / 7, x)


@pytest.mark.parametrize("shape", [(2, 1, 2, 1), (2, 2, 5, 4), (1, 6, 3, 1)])
def test_a_window_whose_bytes_come_in_pairs(any_device, shape):
    weights = random(8, shape[1], 2, 2, dtype="int8")

    def layer(x):
        return ops.conv_integer(x, *map(x.graph.constant, (weights, np.int8(2))), padding=1)

    check(any_device, layer, random(*shape, dtype="int8"))
