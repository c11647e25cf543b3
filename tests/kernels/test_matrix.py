"""Matmul and convolution: every tiling, on sizes that divide no tile."""

import numpy as np
import pytest

from anygpu import ops
from anygpu.kernels.matrix import cooperative, fragment, scalar
from tests.checking import check, kernels, random


def has_matrices(device):
    return "cooperative-matrix" in device.info.features


def product_kernel(device, dtype, *, packed=False):
    if (
        dtype == "float16"
        and packed
        and fragment.has_fragments(device.capabilities, np.dtype("float16"))
    ):
        return "fragment_product"
    return (
        "cooperative_product" if dtype == "float16" and has_matrices(device) else "scalar_product"
    )


def test_each_portable_tiling(any_device):
    a, b = random(2, 137, 52), random(2, 52, 132)
    for name in (f"scalar_product {x}" for x in scalar.tilings(any_device.capabilities)):
        (dispatch,) = check(any_device, ops.matmul, a, b, prefer=name)
        assert dispatch.kernel == name


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_long_depth_is_split_between_workgroups(any_device, dtype):
    def layer(x, weights):
        return ops.relu(ops.conv(x, weights, padding=1) + 0.5)

    x, weights = random(1, 1000, 3, 2, dtype=dtype), random(12, 1000, 3, 3, dtype=dtype) / 32
    for symbolic in ((), (1,)):
        *_, first, second = check(
            any_device, layer, x, weights, symbolic=symbolic, prefer="*parts*"
        )
        assert first is second and "parts" in first.kernel


def test_each_cooperative_tiling(device):
    a, b = random(137, 296, dtype="float16"), random(296, 136, dtype="float16")
    for shape in cooperative.shapes_for(device.capabilities, np.dtype("float16"))[:1]:
        for tiling in cooperative.tilings(shape, device.capabilities):
            name = f"cooperative_product {tiling} m{shape.m}n{shape.n}k{shape.k}"
            (dispatch,) = check(device, lambda a, b: ops.relu(a @ b), a, b, prefer=name)
            assert dispatch.kernel == name


def test_each_matrix_shape_that_the_driver_reports(device):
    a, b = random(70, 72, dtype="float16"), random(72, 40, dtype="float16")
    shapes = cooperative.shapes_for(device._queue.backend.capabilities, np.dtype("float16"))
    assert bool(shapes) == has_matrices(device)
    for shape in shapes:
        name = f"m{shape.m}n{shape.n}k{shape.k}"
        (dispatch,) = check(device, ops.matmul, a, b, prefer=f"cooperative_product * {name}")
        assert dispatch.metacommand and dispatch.kernel.endswith(name)


PRODUCTS = {
    "odd sizes": (ops.matmul, (37, 19), (19, 23)),
    "transposed": (lambda a, b: ops.transpose(a) @ ops.transpose(b), (40, 24), (48, 40)),
    "broadcast batches": (ops.matmul, (2, 1, 3, 5, 8), (1, 2, 3, 8, 6)),
    "vector": (ops.matmul, (50,), (50, 9)),
    "no depth": (ops.matmul, (3, 0), (0, 8)),
    "epilogue through views": (
        lambda a, b: ops.transpose(ops.reshape(a @ b, (5, 3, 2, 8)), (0, 2, 1, 3)) * 2,
        (15, 16),
        (16, 16),
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_products(any_device, name, dtype):
    function, *shapes = PRODUCTS[name]
    dispatches = check(any_device, function, *(random(*s, dtype=dtype) for s in shapes))
    expected = "vector_product" if name == "vector" else product_kernel(any_device, dtype)
    assert kernels(dispatches) == [expected]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_every_size_symbolic(any_device, dtype):
    a, b = random(3, 37, 19, dtype=dtype), random(3, 19, 23, dtype=dtype)
    check(any_device, ops.matmul, a, b, symbolic=(0, 1, 2))


def test_float16_products_are_summed_in_float32(any_device):
    a, b = abs(random(8, 4096, dtype="float16")), abs(random(4096, 8, dtype="float16"))
    check(any_device, ops.matmul, a, b, tolerance=1e-3)


# (input shape, weights' shape, options)
CONVOLUTIONS = {
    "3x3": ((2, 16, 9, 7), (24, 16, 3, 3), {"padding": 1}),
    "first layer": ((1, 3, 17, 13), (10, 3, 5, 5), {"stride": 2, "padding": [(1, 2), (2, 0)]}),
    "grouped": ((2, 24, 6, 5), (15, 8, 3, 2), {"groups": 3, "dilation": (2, 1), "padding": 1}),
    "depthwise": ((2, 16, 9, 7), (16, 1, 3, 3), {"groups": 16, "stride": 2, "padding": 1}),
    "multiplier": ((1, 5, 6, 6), (10, 1, 3, 3), {"groups": 5}),
    "1-D": ((2, 1, 50), (6, 1, 7), {"stride": 3}),
    "3-D": ((1, 4, 4, 5, 6), (8, 4, 2, 3, 2), {"padding": 1}),
}
TRANSPOSED = {
    "doubling": ((2, 8, 5, 6), (8, 8, 2, 2), {"stride": 2}),
    "overlapping": ((1, 6, 5, 4), (6, 2, 3, 4), {"stride": 2, "padding": 1, "groups": 2}),
    "long": ((1, 4, 1500), (4, 3, 4), {"stride": 2, "output_padding": 1, "dilation": 2}),
}


@pytest.mark.parametrize("name", [*CONVOLUTIONS, *TRANSPOSED])
@pytest.mark.parametrize(("dtype", "symbolic"), [("float32", (0, 2, 3)), ("float16", ())])
def test_convolutions(any_device, name, dtype, symbolic):
    function = ops.conv if name in CONVOLUTIONS else ops.conv_transpose
    shape, weights, options = (CONVOLUTIONS | TRANSPOSED)[name]

    def layer(x):
        y = function(x, x.graph.constant(random(*weights, dtype=dtype)), **options)
        return ops.relu(y + 0.5)

    dispatches = check(any_device, layer, random(*shape, dtype=dtype), symbolic=symbolic)
    depthwise = name in ("depthwise", "multiplier")
    assert (
        "depthwise" if depthwise else product_kernel(any_device, dtype, packed=True)
    ) in kernels(dispatches)


def test_weights_may_be_inputs_and_depthwise_may_use_the_skeleton(device):
    x, w = random(1, 6, 5, 5), random(6, 1, 3, 3)
    dispatches = check(device, lambda x, w: ops.conv(x, w, groups=6), x, w, prefer="scalar_*")
    assert "scalar_product" in kernels(dispatches)


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_products_of_64_bit_numbers(device, dtype):
    check(device, lambda a, b: a @ b, random(70, 45, dtype=dtype), random(45, 33, dtype=dtype))


@pytest.mark.parametrize("block", ["1x4", "2x8", "4x4"])
@pytest.mark.parametrize(("kernel", "stride"), [((5, 5), 1), ((2, 3), 2), ((7,), 1)])
def test_each_depthwise_block(device, block, kernel, stride):
    weights = random(8, 1, *kernel, dtype="float16")

    def layer(x):
        return ops.relu(ops.conv(x, x.graph.constant(weights), stride=stride, padding=2, groups=8))

    x = random(2, 8, *(6, 19)[-len(kernel) :], dtype="float16")
    dispatches = check(device, layer, x, prefer=f"depthwise {block}")
    assert dispatches[-1].kernel.startswith("depthwise") and "team" not in dispatches[-1].kernel
