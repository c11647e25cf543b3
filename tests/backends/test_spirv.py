"""What is added to Slang's SPIR-V before a driver sees it."""

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.backends import slang, spirv
from anygpu.backends.spirv import FloatMode
from anygpu.backends.vulkan import constants as c
from anygpu.backends.vulkan.float_controls import float_controls
from anygpu.backends.vulkan.pipelines import Pipelines
from tests.checking import build, check, random

EXECUTION_MODE, DECORATE, NO_CONTRACTION = 16, 71, 42
SPECIAL, NEAREST, SUBNORMAL = (
    FloatMode.SignedZeroInfNanPreserve,
    FloatMode.RoundingModeRTE,
    FloatMode.DenormPreserve,
)


def declared(code):
    modes = [x for op, x in spirv._instructions(code) if op == EXECUTION_MODE]
    found = [(mode, x[2]) for x in modes for mode in FloatMode if x[1] == mode.value[0]]
    assert {mode.value[1] for mode, _ in found} <= set(spirv.capabilities(code))
    assert len(found) == len(set(found))
    return set(found)


@pytest.fixture
def module_of(monkeypatch):
    """Gives what the driver got for the last kernel of a function."""
    device, create, modules = anygpu.Device("vulkan"), Pipelines._create, []

    def watched(pipelines, shader, code, *others, **options):
        modules.append(code)
        return create(pipelines, shader, code, *others, **options)

    monkeypatch.setattr(Pipelines, "_create", watched)
    monkeypatch.setattr(device._queue.backend._pipelines, "_live", {})
    return lambda *arguments: check(device, *arguments) and modules[-1]


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        ("float32", {(SPECIAL, 32)}),
        ("float64", {(SPECIAL, 32), (SPECIAL, 64)}),
        ("float16", {(SPECIAL, 32), (SPECIAL, 16), (NEAREST, 16)}),
    ],
)
def test_the_modes_that_reach_the_driver(module_of, dtype, expected):
    modes = declared(module_of(lambda x: x + x, np.ones(3, dtype)))
    assert expected <= modes and (dtype == "float16" or modes == expected)


@pytest.mark.parametrize(
    ("independence", "lacking", "widths"),
    [
        (c.SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL, "Float64", {16}),
        (c.SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY, "Float32", {16, 64}),
        (c.SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE, "nothing", {16, 32, 64}),
        (c.SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE, "Float64", set()),
    ],
)
def test_float16s_modes_bring_the_widths_that_are_tied_to_it(independence, lacking, widths):
    def property_of(name):
        return independence if name.endswith("Independence") else not name.endswith(lacking)

    modes = float_controls(property_of)[16]
    for wanted in (NEAREST, SUBNORMAL):
        assert {width for mode, width in modes if mode is wanted} == widths


def test_the_modes_in_the_source_that_slangpy_gets(monkeypatch):
    modules_for, made = slang.modules_for, []

    def noting(*arguments, **options):
        made.append(modules_for(*arguments, **options))
        return made[-1]

    monkeypatch.setattr(slang, "modules_for", noting)
    x = np.ones(11, "float16")
    program = anygpu.Device("slangpy-vulkan").compile(*build(lambda x: x * 3 + x, [x]))
    assert (program(x0=x)["y0"] == 4).all()
    assert {(SPECIAL, 32), (NEAREST, 16)} <= declared(slang.translate(made[-1], slang.Format.SPIRV))


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_narrow_types_are_asked_for_only_in_storage_buffers(module_of, dtype):
    needs = set(spirv.capabilities(module_of(lambda x: x + x, np.ones(3, dtype))))
    assert not needs & spirv._STORAGE_ONLY.keys()


@pytest.mark.parametrize("function", [ops.sin, lambda x: x / (x + 2)])
def test_sums_that_rely_on_their_order_are_marked(module_of, function):
    instructions = spirv._instructions(module_of(function, random(9) / 9))
    assert sum(op == DECORATE and x[1] == NO_CONTRACTION for op, x in instructions) >= 3


def test_barriers_order_shared_memory_under_vulkans_memory_model(module_of):
    halves = random(40, 40, dtype="float16")
    code = list(spirv._instructions(module_of(ops.matmul, halves, halves)))
    constants = {x[1]: x[2] for op, x in code if op == spirv._Op.CONSTANT}
    semantics = {constants[x[2]] for op, x in code if op == spirv._Op.CONTROL_BARRIER}
    assert semantics == {0x6108}  # on shared memory: acquire, release, make available and visible
    for kind, (_, flags) in spirv._ACCESSES.items():
        marked = [sum(x[flags : flags + 1]) & 0x20 for op, x in code if op == kind]
        assert all(marked) if kind.name.startswith("MATRIX") else any(marked)
