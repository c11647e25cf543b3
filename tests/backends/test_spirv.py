"""A driver is told to keep NaN and infinities, in the widths for which it offers that."""

import numpy as np
import pytest

import anygpu
from anygpu.backends import spirv
from anygpu.backends.vulkan.pipelines import Pipelines
from tests.checking import build

EXECUTION_MODE, IEEE_MODE, IEEE_CAPABILITY = 16, 4461, 4466


@pytest.mark.parametrize(
    ("dtype", "offered", "declared"),
    [
        ("float32", [16, 32, 64], {32}),
        ("float64", [16, 32, 64], {32, 64}),
        ("float64", [32], {32}),
        ("float32", [], set()),
    ],
)
def test_the_modes_that_reach_the_driver(monkeypatch, dtype, offered, declared):
    device, create, modules = anygpu.Device("vulkan"), Pipelines._create, []
    backend = device._queue.backend
    assert 32 in backend.device.adapter.ieee_widths

    def watched(pipelines, shader, code, *others):
        modules.append(code)
        return create(pipelines, shader, code, *others)

    monkeypatch.setattr(Pipelines, "_create", watched)
    monkeypatch.setattr(backend.device.adapter, "ieee_widths", offered)
    monkeypatch.setattr(backend._pipelines, "_live", {})
    x = np.ones(3, dtype)
    assert (device.compile(*build(lambda x: x + x, [x]))(x0=x)["y0"] == 2).all()
    (code,) = modules
    modes = [x for op, x in spirv._instructions(code) if op == EXECUTION_MODE]
    assert {x[2] for x in modes if x[1] == IEEE_MODE} == declared
    assert (IEEE_CAPABILITY in spirv.capabilities(code)) == bool(declared)
