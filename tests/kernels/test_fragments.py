"""The kernels for 16×8×16 matrices. A device that lacks those runs them on an emulation."""

from pathlib import Path

import numpy as np
import pytest

from anygpu import ops
from anygpu.kernels.codegen import builder
from anygpu.kernels.matrix import fragment
from anygpu.kernels.matrix.estimate import Pace
from anygpu.kernels.matrix.subgroup_grid import Grid
from anygpu.runtime.trust import Trust
from tests.checking import check, kernels, random

# An emulated multiply is slow to compile, so these have few, but take each path of the kernel.
SMALL_TILINGS = dict.fromkeys(
    [
        fragment.Tiling(16, 64, 64, stages=2, grid=Grid(2, 2, 1)),
        fragment.Tiling(32, 32, 32, stages=2, grid=Grid(4, 1, 1), fenced=False),
        fragment.Tiling(16, 64, 64, stages=0, grid=Grid(2, 1, 2)),
    ],
    Pace(1, 1, 1, 1),
)


@pytest.fixture
def tilings(device, monkeypatch):
    if fragment.has_fragments(device._queue.backend.capabilities):
        return fragment.TILINGS
    original, emulation = builder.template, Path(__file__).with_name("emulated_fragments.slang")

    def template(path):
        return original(path).replace(original("matrix/fragments.slang"), emulation.read_text())

    monkeypatch.setattr(builder, "template", template)
    monkeypatch.setattr(fragment, "has_fragments", lambda device: True)
    monkeypatch.setattr(fragment, "TILINGS", SMALL_TILINGS)
    monkeypatch.setattr(Trust, "__call__", lambda self, metacommand: True)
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


def test_attention(device, tilings):
    q, k, v = half(2, 37, 24), half(2, 75, 24), half(2, 75, 32)
    mask = np.arange(75) < np.array([70, 3])[:, None, None]
    prefer = "fragment_attention 64x32"
    assert kernels(check(device, ops.attention, q, k, v, mask, prefer=prefer)) == [
        "fragment_attention"
    ]
