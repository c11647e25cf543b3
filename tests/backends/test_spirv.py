"""A driver is told to keep NaN and infinities, in the widths for which it offers that."""

import numpy as np
import pytest

import anygpu
from anygpu.backends import slang, spirv
from anygpu.backends.vulkan.pipelines import Pipelines
from tests.checking import build

EXECUTION_MODE, IEEE_MODE, IEEE_CAPABILITY = 16, 4461, 4466


def declared_widths(code):
    modes = [x for op, x in spirv._instructions(code) if op == EXECUTION_MODE]
    return sorted(x[2] for x in modes if x[1] == IEEE_MODE)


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
    assert declared_widths(code) == sorted(declared)
    assert (IEEE_CAPABILITY in spirv.capabilities(code)) == bool(declared)


def test_the_modes_in_the_source_that_slangpy_gets(monkeypatch):
    modules_for, made = slang.modules_for, []
    monkeypatch.setattr(slang, "modules_for", lambda *x: made.append(modules_for(*x)) or made[-1])
    x = np.ones(11, "float32")
    program = anygpu.Device("slangpy-vulkan").compile(*build(lambda x: x * 3 + x, [x]))
    assert (program(x0=x)["y0"] == 4).all()
    code = slang.translate(made[-1], slang.Format.SPIRV)
    assert declared_widths(code).count(32) == 1 and IEEE_CAPABILITY in spirv.capabilities(code)
