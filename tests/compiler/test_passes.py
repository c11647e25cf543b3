"""What the passes recognise and fuse, seen in the dispatches and checked against NumPy."""

import math

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.compiler.passes.fold import fold
from anygpu.compiler.passes.recognise import recognise
from anygpu.ir.graph import walk
from anygpu.ir.printer import format_graph
from tests.checking import assert_close, build, check, kernels, random
from tests.differential.variants import Variant


def mean(x):
    return ops.reduce_mean(x, -1, keepdims=True)


def weights(x, *shape, seed=None):
    return x.graph.constant(random(*shape, seed=seed).astype(x.dtype) / 4)


def tensorflow_norm(x, scale):
    inverse = 1 / ops.sqrt(mean((x - mean(x)) ** 2) + 1e-5) * scale
    return x * inverse + (scale - mean(x) * inverse)


NORMS = {
    "torch": lambda x, g: (x - mean(x)) / ops.sqrt(mean((x - mean(x)) ** 2) + 1e-5) * g + g,
    "scale first": lambda x, g: g * (x - mean(x)) * (mean((x - mean(x)) ** 2) + 1e-5) ** -0.5,
    "rms": lambda x, g: g * (x * (1 / ops.sqrt(1e-6 + mean(x * x)))),
    "sum": lambda x, g: g * x / ops.sqrt(ops.reduce_sum(x * x, -1, keepdims=True) / 24 + 1e-6),
    "flax": lambda x, g: (
        (x - mean(x)) * (g / ops.sqrt(ops.relu(mean(x * x) - mean(x) * mean(x)) + 1e-6))
    ),
    "tensorflow": tensorflow_norm,
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_one_kernel_however_it_is_spelled(device, name):
    assert kernels(check(device, NORMS[name], random(2, 5, 24), random(24))) == ["rows"]


def test_a_lookalike_of_a_norm_is_left_alone(device):
    def mixed_axes(x):
        centred = x - ops.reduce_mean(x, 0, keepdims=True)
        return centred / ops.sqrt(mean(centred * centred) + 1e-5)

    check(device, mixed_axes, random(6, 6))


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x: x * (ops.erf(x / math.sqrt(2)) + 1) * 0.5,
        lambda x: (0.5 * x) * (1 + ops.erf(x * 0.70710678)),
        lambda x: x * (0.5 * (1 + ops.erf(x / 1.4140625))),
    ],
)
def test_gelu_is_recognised(spelling):
    _, outputs = build(spelling, [random(4)])
    (result,) = fold(recognise(fold(list(outputs.values()))))
    names = [value.op.name for value in walk([result])]
    assert names == ["input", "normal_cdf", "multiply"], format_graph({"y": result})


def swap(k):
    return ops.transpose(k, (0, 1, 3, 2))


def torch_default(q, k, v, mask):
    p = ops.softmax(
        (q * 0.5) @ (swap(k) * 0.5) + ops.where(mask, 0, ops.full(q.graph, (), -np.inf))
    )
    return ops.where(ops.is_nan(p), 0, p) @ v


def merged_batches(q, k, v, mask):
    scores = ops.reshape(q, (6, 9, 16)) @ ops.reshape(swap(k), (6, 16, 9))
    scores = ops.where(mask, ops.reshape(scores, (2, 3, 9, 9)), -1e4)
    return ops.softmax(ops.reshape(scores, (6, 9, 9))) @ ops.reshape(v, (6, 9, 16))


ATTENTIONS = {
    "eager": lambda q, k, v, m: ops.softmax(q @ swap(k) / 4 + ops.cast(~m, "float32") * -3e38) @ v,
    "capped": lambda q, k, v, m: ops.softmax(ops.where(m, 5 * ops.tanh(q @ swap(k) / 5), -1e9)) @ v,
    "torch's default": torch_default,
    "merged batches": merged_batches,
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_recognised(device, name):
    q, k, v = (random(2, 3, 9, 16, seed=seed) for seed in range(3))
    mask = np.arange(9) < np.array([6, 0])[:, None, None, None]  # the second hides every key
    found = kernels(check(device, ATTENTIONS[name], q, k, v, mask))
    assert [name for name in found if name != "elementwise"] == ["portable_attention"]
    assert len(found) <= 2


def test_a_residual_block_is_one_kernel_a_convolution(device):
    def block(x):
        statistics = [weights(x, 8, seed=seed) for seed in range(3)] + [ops.full(x.graph, (8,), 2)]
        x = ops.relu(ops.batch_norm(ops.conv(x, weights(x, 8, 3, 3, 3), padding=1), *statistics))
        return ops.relu(ops.conv(x, weights(x, 8, 8, 3, 3), padding=1) + x)

    found = kernels(check(device, block, random(2, 3, 7, 6), symbolic=(2, 3)))
    assert found == [
        "elementwise",
        "scalar_product",
        "scalar_product",
    ]  # the first goes channels-last


def test_a_convolution_that_two_read_keeps_its_weights(device):
    def shared(x):
        y = ops.conv(x, weights(x, 4, 4, 1, 1))
        return [y * weights(x, 4, 1, 1), y + 1, y]

    check(device, shared, random(1, 4, 3, 3))


def test_queries_keys_and_values_are_one_product(device):
    def layer(x):
        projections = (x @ weights(x, 16, 16, seed=i) + weights(x, 16, seed=i) for i in range(3))
        split = (ops.transpose(ops.reshape(p, (2, -1, 2, 8)), (0, 2, 1, 3)) for p in projections)
        return ops.attention(*split)

    found = kernels(check(device, layer, random(2, 5, 16), symbolic=(1,)))
    assert found == ["scalar_product", "portable_attention"]


def test_casts_are_never_merged(device):
    x = np.array([-0.2, 0, 0.2, 1.5], np.float32)
    check(device, lambda x: ops.cast(ops.cast(x, "int32"), "bool"), x)


def test_a_long_chain_of_overlapping_views_does_not_explode(device):
    def smooth(x):
        for _ in range(40):
            x = (x[1:] + x[:-1]) * 0.5
        return x

    assert len(check(device, smooth, random(50))) <= 40


def test_fp16_keeps_masks_and_positions_in_float32(device):
    def layer(x, positions):
        angles = ops.cast(positions, "float32")[:, None] @ weights(x, 1, 8)
        return ops.softmax(
            x @ weights(x, 8, 8) + ops.where(x > -1, 0, ops.full(x.graph, (), -3e38))
        ), ops.sin(angles)

    positions = np.array([1, 2049, 4099], np.int32)
    check(device, layer, random(5, 8), positions, precision="fp16", tolerance=5e-3)


def test_a_command_list_reports_an_overflow_which_a_run_mends(device, first_use):
    def layers(x):
        return x @ weights(x, 8, 8) * 6e4 @ weights(x, 8, 8)

    x = random(5, 8) * 4
    program, commands = device.compile(*build(layers, [x]), precision="fp16"), device.commands()
    commands.dispatch(program, {"x0": device.tensor(x)}, {"y0": device.empty((5, 8))})
    with pytest.raises(anygpu.InputError, match="beyond float16's range"):
        device.queue.submit(commands).wait()
    check(device, layers, x, precision="fp16", tolerance=1e-2)


def test_squares_in_a_float16_model_do_not_overflow(device):
    def spread(x):
        squares = ops.reduce_sum(x * x, 1, keepdims=True)
        return x / ops.sqrt(squares + ops.reduce_max(squares))

    check(device, spread, random(4, 300, dtype="float16") * 800)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_scores_of_a_decomposed_attention_are_never_rounded(device, dtype, fused):
    """Its products are 160,000 and 160,002, which float16 cannot hold nor bfloat16 tell apart."""
    q, k, v = (np.zeros((1, rows, 264), dtype) for rows in (1, 2, 2))
    q[..., :2], k[..., 0], k[0, 1, 1], v[0, 1] = (400, 1), 400, 2, 1
    graph, outputs = build(lambda *qkv: ops.attention(*qkv, scale=1), [q, k, v])
    variant = Variant(fused)
    with variant.in_force(set()):
        y = variant.compile(device, graph, outputs, {}, "model")(x0=q, x1=k, x2=v)["y0"]
    assert_close(y, np.full(y.shape, 1 / (1 + np.exp(-2)), dtype))


def test_a_transposed_output_is_stored_where_it_is_computed(device):
    def first_pixels(x, w):
        return ops.transpose(ops.conv(ops.transpose(x, (0, 3, 1, 2)), w), (0, 2, 3, 1))

    dispatches = check(device, first_pixels, random(2, 5, 5, 8), random(16, 8, 1, 1))
    assert kernels(dispatches)[-1].endswith("product")


def test_a_large_product_with_odd_rows_is_padded(device):
    a, b = random(256, 259, dtype="float16"), random(259, 261, dtype="float16")
    assert kernels(check(device, ops.matmul, a, b))[0] == "elementwise"


def test_an_aliased_view_can_also_be_read_by_a_kernel_with_views_of_its_own(device):
    graph = anygpu.Graph()
    graph.input("old", (2, 20000))
    rows = ops.reshape(graph.input("x", (40000,)), (2, 20000))
    outputs = {"new": rows, "total": ops.reduce_sum(rows)}
    x = random(40000, dtype="int8").astype("float32")
    program = device.compile(graph, outputs, aliases={"new": "old"})
    results = program(old=device.empty((2, 20000)), x=x)
    np.testing.assert_array_equal(results["new"].numpy().ravel(), x)
    assert results["total"] == x.sum()


def test_a_chain_of_views_may_be_cut_right_before_a_kernel_with_views_of_its_own(device):
    def shuffled_sum(x):
        for _ in range(8):
            x = ops.reshape(ops.transpose(x), (2, 20000))
        return ops.reduce_sum(ops.transpose(x))

    check(device, shuffled_sum, random(2, 20000, dtype="int32"))


@pytest.mark.parametrize("symbolic", [(), (0,), (1,), (0, 1)])
@pytest.mark.parametrize(("rows", "step"), [(2, 1), (3, 1), (3, -1)])
def test_indices_stay_within_32_bits_through_transposes_and_reshapes(device, rows, step, symbolic):
    """Simplified, these divide products of two positions, and have factors beyond 64 bits."""

    def shuffled(x):
        for _ in range(3):
            x = ops.reshape(ops.transpose(x), x.shape)[::step]
        return x

    check(device, shuffled, np.arange(rows * 100_000).reshape(rows, -1), symbolic=symbolic)
