"""The code that only Direct3D takes, and vkd3d refuses in part, is right when Vulkan runs it."""

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.kernels.codegen import builder


@pytest.fixture
def device(monkeypatch):
    original = builder.template

    def template(path):
        return "#define ANYGPU_D3D12 1\n" * (path == "codegen/targets.slang") + original(path)

    monkeypatch.setattr(builder, "template", template)
    return anygpu.Device("vulkan", without=["device-addresses", "subgroups", "int8", "int16"])


@pytest.mark.parametrize(
    ("ours", "reference", "units"),
    [(ops.floor, np.floor, 0), (ops.rint, np.rint, 0), (ops.sqrt, np.sqrt, 1)],
)
def test_float64(device, ours, reference, units):
    """Without subnormal numbers, which Vulkan may take for zero."""
    rng, limits = np.random.default_rng(0), np.finfo(np.float64)
    edges = [0, 0.5, 1, 2.5, 49, 2**52 - 0.5, 2**53, limits.tiny, limits.max, np.inf, np.nan]
    x = np.concatenate([edges, 2 ** rng.uniform(-5, 60, 500), 2 ** rng.uniform(-1022, 1023, 500)])
    x = np.concatenate([x, -x])
    graph = anygpu.Graph()
    program = device.compile(graph, {"y": ours(graph.input("x", x.shape, "float64"))})
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(program(x=x)["y"], reference(x), rtol=units * limits.eps)
