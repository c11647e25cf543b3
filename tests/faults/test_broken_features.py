"""Features and meta-commands that a driver gets wrong, or is slow at, are left unused."""

import dataclasses
import os
import re
import subprocess
import sys
import warnings

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.backends import slang
from anygpu.backends.vulkan.adapter import Adapter
from anygpu.kernels import registry
from anygpu.kernels.matrix import cooperative
from anygpu.ops import matrix
from anygpu.runtime.device import calibration, examination, opening
from tests.checking import check, kernels, random


@pytest.fixture
def miscompile(first_use, monkeypatch):
    """Makes the driver seem to have the fault, wherever a source matches."""

    def plant(pattern, replacement, where=""):
        def to_spirv(source):
            return original(re.sub(pattern, replacement, source) if where in source else source)

        original = slang.to_spirv
        monkeypatch.setattr(slang, "to_spirv", to_spirv)

    return plant


def everything(x, halves):
    return ops.softmax(x), halves * halves, ops.cast(x * 9, "int64") * 2**33


FAULTS = {
    "subgroups": (r"WaveReadLaneAt\(x, ", "WaveReadLaneAt(x, 1 | "),
    "float16": (r"half2\(float2\(a, b\)\)", "half2(clamp(float2(a, b), -65504.0, 65504.0))"),
    "float64": (r"bit_cast<double>\(", "1.0000001l * bit_cast<double>("),
}


@pytest.mark.parametrize("feature", FAULTS)
def test_a_broken_feature_is_left_unused(miscompile, monkeypatch, feature):
    offered = set(anygpu.devices("vulkan")[0].features)
    miscompile(*FAULTS[feature])
    with pytest.warns(anygpu.FallbackWarning, match=f"self-test with {feature}, so it runs with"):
        device = anygpu.Device("vulkan")
    assert offered - set(device.info.features) - {"cooperative-matrix"} == {feature}
    with np.errstate(over="ignore"):
        check(device, everything, random(3, 700), random(50, dtype="float16") * 200)

    opening._opened.clear(), opening._verdicts.clear()
    monkeypatch.setattr(opening, "examine", None)  # the next process need not find it out again
    with pytest.warns(anygpu.FallbackWarning, match=feature):
        assert anygpu.Device("vulkan").info == device.info


def test_lavapipes_own_broken_shuffles():
    """It has them with 32 lanes."""
    program = (
        "import anygpu; from tests.checking import check, random; "
        "check(anygpu.Device('vulkan'), anygpu.ops.softmax, random(3, 700))"
    )
    variables = os.environ | {"LP_NATIVE_VECTOR_WIDTH": "1024"}
    subprocess.run([sys.executable, "-c", program], env=variables, check=True)


def test_any_exception_in_the_self_test_fails_the_device(first_use, monkeypatch):
    monkeypatch.setattr(examination, "self_test", lambda queue: np.int64(2**63))
    with pytest.raises(anygpu.DeviceError, match=r"fails its self-test: .*too large"):
        anygpu.Device("vulkan")


def halves(size):
    return [random(size, size, dtype="float16", seed=seed) for seed in range(2)]


def test_a_wrong_tiling_costs_only_itself(miscompile):
    device = anygpu.Device("vulkan")
    shape = cooperative.shapes_for(device.capabilities, np.dtype("float16"))[0]
    *_, tiling = cooperative.tilings(shape, device.capabilities)
    name = f"cooperative_product {tiling} m{shape.m}n{shape.n}k{shape.k}"
    assert device._gpu[1](registry.named("cooperative_product"))
    tile = f"#define TILE_M {tiling.m}\n#define TILE_N {tiling.n}\n#define TILE_K {tiling.k}\n"
    miscompile(r"MatrixC\(ACCUMULATOR\(0\)\)", "MatrixC(ACCUMULATOR(9))", tile)
    with pytest.warns(anygpu.FallbackWarning, match=f"test of {name} .wrong results"):
        (dispatch,) = check(device, ops.matmul, *halves(72), prefer=name)
    assert dispatch.kernel != name and kernels([dispatch]) == ["cooperative_product"]


@pytest.fixture
def hardware(first_use, monkeypatch):
    """Software drivers are neither calibrated nor raced."""
    monkeypatch.setattr(Adapter, "_kind", lambda _: "integrated")
    monkeypatch.setattr(Adapter, "_cores", lambda _: 0)


def small_race(graph):
    return [graph.input("a", (64, 64), "float16") @ graph.input("b", (64, 64), "float16")]


@pytest.mark.parametrize("slowed", ["cooperative_product", "scalar_product"])
def test_a_metacommand_must_be_faster_than_the_portable_kernel(hardware, monkeypatch, slowed):
    """The slowed one does its work 100 times, which no disturbance can hide."""

    def slow(kernel):
        def offer(problem):
            for candidate in kernel.offer(problem):
                yield candidate._replace(build=lambda build=candidate.build: build() * 100)

        kernel = dataclasses.replace(kernel, race=kernel.race and small_race)
        return dataclasses.replace(kernel, offer=offer) if kernel.name == slowed else kernel

    products = [registry.named(name) for name in ("cooperative_product", "scalar_product")]
    monkeypatch.setitem(registry._IMPLEMENTATIONS, matrix.MATMUL, [slow(x) for x in products])
    device = anygpu.Device("vulkan")
    with warnings.catch_warnings(action="error"):
        (chosen,) = set(kernels(check(device, ops.matmul, *halves(40))))
        preferred = check(device, ops.matmul, *halves(40), prefer="cooperative_product *")
    assert chosen != slowed and set(kernels(preferred)) == {"cooperative_product"}


def test_the_calibration_replaces_the_guesses_and_is_cached(hardware, monkeypatch):
    paces = iter([4000.0, 200_000.0 * 8, 900.0])  # of all workgroups, of one, and of copies
    monkeypatch.setattr(calibration, "_per_second", lambda *_: next(paces))
    for _ in range(2):
        device = anygpu.Device("vulkan").capabilities
        assert (device.cores, device.rate) == (5, 4000 * 2048 * 256 * 128)
        assert device.bandwidth == 900 * 2 * (16 << 20)
        opening._opened.clear(), opening._verdicts.clear()


def test_the_calibration_runs(device):
    cores, rate, bandwidth = calibration.calibrate(device._queue)
    assert cores >= 1 and rate > 0 and bandwidth > 0
