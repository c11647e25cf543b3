"""The kernels for matrices of a known layout. A device that lacks those runs an emulation."""

from pathlib import Path

import numpy as np
import pytest

from anygpu import ops
from anygpu.kernels.attention import fragment as attention
from anygpu.kernels.codegen import builder
from anygpu.kernels.matrix import fragment
from anygpu.kernels.matrix.estimate import Pace
from anygpu.kernels.matrix.subgroup_grid import Grid
from anygpu.kernels.registry import named
from anygpu.onnx.operators.microsoft_blocks import dequantize_blocks
from anygpu.ops.matrix import indexed_matmul
from anygpu.runtime.device.trust import Trust
from tests.checking import check, kernels, random
from tests.kernels import training

# An emulated multiply is slow to compile, so these have few, but take each path of the kernel.
SMALL_TILINGS = dict.fromkeys(
    [
        fragment.Tiling(32, 64, 64, stages=2, grid=Grid(2, 2, 1)),
        fragment.Tiling(48, 32, 64, stages=2, grid=Grid(3, 1, 2), turn=2),
        fragment.Tiling(16, 64, 64, stages=0, grid=Grid(1, 1, 2)),
    ],
    Pace(1, 1, 1, 1),
)

needs_float16 = pytest.mark.usefixtures("float16")


@pytest.fixture
def float16(device):
    if "float16" not in device.info.features:
        pytest.skip("codes are decoded in float16, which this device lacks")


def needs_subgroups(device):
    if not device.capabilities.subgroup:
        pytest.skip("the skeleton for few rows counts on subgroups, as real fragments have")


@pytest.fixture
def tilings(device, monkeypatch):
    if fragment.has_fragments(device.capabilities, np.dtype("float16")):
        return fragment.TILINGS
    original, emulation = builder.template, Path(__file__).with_name("emulated_fragments.slang")

    def template(path):
        return original(path).replace(original("matrix/fragments.slang"), emulation.read_text())

    monkeypatch.setattr(builder, "template", template)
    for module in (fragment, attention):
        monkeypatch.setattr(module, "has_fragments", lambda device, dtype: dtype.itemsize == 2)
    monkeypatch.setattr(fragment, "TILINGS", SMALL_TILINGS)
    monkeypatch.setattr(fragment, "QUANTISED_TILINGS", SMALL_TILINGS)
    monkeypatch.setattr(Trust, "__call__", lambda self, metacommand: True)
    monkeypatch.setattr(Trust, "wrong", lambda self, variants: [])
    return SMALL_TILINGS


def half(*shape, seed=None):
    return random(*shape, dtype="float16", seed=seed)


def test_products_with_each_tiling(device, tilings):
    weights, bias = half(584, 76), half(76)

    def layer(x, residual):
        return ops.relu(x @ x.graph.constant(weights) + x.graph.constant(bias) + residual)

    for tiling in tilings:
        name = f"fragment_product {tiling}"
        (dispatch,) = check(
            device, layer, half(139, 584), half(139, 76), symbolic=(0,), prefer=name
        )
        assert dispatch.kernel == name


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (16, 2)])
def test_convolutions(device, tilings, channels, groups):
    weights = half(38, channels // groups, 3, 3)

    def layer(x):
        return ops.conv(x, x.graph.constant(weights), padding=1, stride=(2, 1), groups=groups)

    assert "fragment_product" in kernels(check(device, layer, half(2, channels, 9, 7)))


def test_a_long_depth_is_split_between_workgroups(device, tilings):
    weights = half(2, 4, 1000, 3, 3).reshape(8, 1000, 3, 3)[:, :504] / 32

    def layer(x):
        return ops.conv(x, x.graph.constant(weights), padding=1, groups=2) + 0.5

    *_, first, second = check(device, layer, half(1, 1008, 3, 2), prefer="fragment* parts*")
    assert first is second and kernels([first]) == ["fragment_product"]


def test_bfloat16_products(device, tilings):
    weights, x = random(200, 76, dtype="bfloat16"), random(39, 200, dtype="bfloat16")
    dispatches = check(device, lambda x: x @ x.graph.constant(weights), x)
    assert kernels(dispatches) == ["fragment_bfloat16_product"]


def test_attention_with_peaks_that_come_late_or_are_huge(device, tilings):
    q, k, v = half(16, 32), half(200, 32), half(200, 32, seed=1)
    bias = np.zeros((16, 200), np.float32)
    bias[0] = np.arange(200)
    bias[1, :130], bias[2], bias[3, 150] = -np.inf, -np.inf, 1e20
    bias[4], bias[5, :70] = np.finfo(np.float32).min, -1e9
    assert kernels(check(device, ops.attention, q, k, v, bias)) == ["fragment_attention"]
    check(device, ops.attention, q * 3000, k * 3000, v)


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [("float16", (32, 32, 32, 64, 16, 2)), ("bfloat16", (32, 64, 32, 32, 32, 1))],
)
def test_attention(device, tilings, monkeypatch, dtype, sizes):
    tiling = attention.Tiling(*sizes)
    for name in ("fragment_attention", "fragment_bfloat16_attention"):
        device._gpu[1](named(name))  # the cache keeps the verdict, which one tiling would spoil
    monkeypatch.setattr(attention, "_tilings", lambda *_: [tiling])
    shapes = (37, 24), (75, 24), (75, tiling.value_depth)
    q, k, v = (random(2, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes))
    mask = np.arange(75) < np.array([70, 3])[:, None, None]
    dispatches = check(device, lambda *x: ops.attention(*x, causal=True), q * 3, k, v, mask)
    assert dispatches[-1].kernel.endswith(f"_attention {tiling}")


def test_attention_with_dropout_and_its_gradients(device, tilings, monkeypatch):
    def small(problem):
        q, _, v = (-(-x.shape[-1] // 32) * 32 for x in problem.anchor.inputs[:3])
        return [attention.Tiling(32, 32, q, v, 16, 2)]

    device._gpu[1](named("fragment_attention"))
    monkeypatch.setattr(attention, "_tilings", small)
    dispatches = check(device, training.trained, *training.operands("float16"), tolerance=4e-3)
    assert kernels(dispatches).count("fragment_attention") == 6


def quantised(graph, depth, columns, bits=4, block=32, zeros=False, matrices=(), seed=0):
    """Weights (*matrices, depth, columns), as ONNX's MatMulNBits and QMoE have them."""
    numbers, blocks = np.random.default_rng(seed), (*matrices, columns, depth // block)

    def constant(*shape):
        return graph.constant(numbers.integers(0, 256, shape, np.uint8))

    packed = constant(*matrices, columns, depth * bits // 8)
    scales = graph.constant(numbers.uniform(-2, 2, blocks) / 2**bits, "float16")
    zeros = constant(*blocks[:-1], -(-blocks[-1] * bits // 8)) if zeros else None
    return ops.move_axis(dequantize_blocks(packed, scales, zeros, bits, block), -1, -2)


CODINGS = [{}, {"bits": 8, "zeros": True, "block": 16}, {"zeros": True, "block": 64}]


@needs_float16
@pytest.mark.parametrize("coding", CODINGS, ids=str)
def test_quantised_products_with_each_tiling(device, tilings, coding):
    def layer(x, residual):
        return x @ quantised(x.graph, 576, 78, **coding) + residual

    for tiling in list(fragment.QUANTISED_TILINGS)[:: 2 if coding else 1]:
        name = f"fragment_quantised_product {tiling}"
        given = half(39, 576), half(39, 78)
        (dispatch,) = check(device, layer, *given, symbolic=(0,), prefer=name)
        assert dispatch.kernel == name


@needs_float16
def test_a_quantised_depth_is_split_between_workgroups(device, tilings):
    dispatches = check(
        device, lambda x: x @ quantised(x.graph, 4576, 32), half(7, 4576), prefer="frag* parts*"
    )
    assert kernels(dispatches) == ["fragment_quantised_product"] * 2


@needs_float16
@pytest.mark.parametrize(("rows", "coding"), list(zip((1, 3, 4), CODINGS, strict=True)), ids=str)
def test_few_rows_take_their_norm_and_their_gate(device, tilings, rows, coding):
    needs_subgroups(device)

    def layer(x):
        y = ops.rms_norm(x, x.graph.constant(half(576) + 2))
        gate, up = (y @ quantised(x.graph, 576, 128, **coding, seed=seed) for seed in range(2))
        hidden = ops.silu(gate / 16) * up / 16
        return hidden @ quantised(x.graph, 128, 70, **coding)

    dispatches = check(device, layer, half(rows, 576), symbolic=(0,), tolerance=2e-2)
    lacks_buffers = bool(coding.get("zeros")) and "device-addresses" not in device.info.features
    assert kernels(dispatches) == ["fragment_vector_product"] * (2 + lacks_buffers)


@needs_float16
def test_packed_codes_also_serve_the_portable_kernels(device, tilings):
    """As they must once a product's rows have been widened to float32."""
    for rows, kernel in ((2, "vector_product"), (9, "*scalar_product")):
        given, layer = half(rows, 96), lambda x: x @ quantised(x.graph, 96, 70, zeros=True)
        assert kernels(check(device, layer, given, prefer=f"{kernel} *")) == [kernel.lstrip("*")]


@needs_float16
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("is_quantised", [False, True])
def test_indexed_products(device, tilings, rows, is_quantised):
    if is_quantised and rows == 1:
        needs_subgroups(device)

    def layer(x, chosen):
        weights = x.graph.constant(half(3, 64, 40))
        weights = quantised(x.graph, 64, 40, matrices=(3,)) if is_quantised else weights
        return indexed_matmul(x, weights, chosen)

    (dispatch,) = check(device, layer, half(5, rows, 64), np.int32([2, 0, 0, 1, 2]))
    assert dispatch.metacommand == (is_quantised or rows > 1)
