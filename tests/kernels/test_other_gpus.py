"""Every tiling that other vendors' GPUs get, on an emulation of their subgroups and matrices."""

import numpy as np
import pytest

from anygpu import ops
from anygpu.kernels.matrix import cooperative
from tests import emulated
from tests.checking import build, check, random
from tests.kernels import training

WITH_MATRICES = [name for name, gpu in emulated.GPUS.items() if gpu["matrix_shapes"]]


def half(*shape, seed=None):
    return random(*shape, dtype="float16", seed=seed)


def check_each_variant(device, family, function, *arrays):
    """Returns their names."""
    program = device.compile(*build(function, arrays))
    lowering = program._plans.compilation().lowering({})
    offered = (name for _, x in lowering.problems for _, name, _ in lowering.candidates(x))
    names = [name for name in offered if name.startswith(family) and "parts" not in name]
    for name in names:
        assert name in [x.kernel for x in check(device, function, *arrays, prefer=name)]
    return names


@pytest.mark.parametrize("name", WITH_MATRICES)
def test_products(name):
    def layer(a, b):
        return ops.relu(a @ b)

    device = emulated.opened(name)
    (shape,) = cooperative.shapes_for(device.capabilities, np.dtype("float16"))
    names = check_each_variant(device, "cooperative", layer, half(137, 168), half(168, 136))
    assert len(names) == len(cooperative.tilings(shape, device.capabilities)) >= 4


@pytest.mark.parametrize("name", WITH_MATRICES)
def test_integer_products(device, name):
    if "int8" not in device.info.features:
        pytest.skip("the emulation needs the driver's 8-bit integers")

    def product(a, b):
        return ops.cast(a, "int32") @ ops.transpose(ops.cast(b, "int32"))

    arrays = random(70, 112, dtype="int8"), random(40, 112, dtype="int8")
    assert check_each_variant(emulated.opened(name), "cooperative_integer", product, *arrays)


@pytest.mark.parametrize("name", WITH_MATRICES)
@pytest.mark.parametrize("depths", [(24, 40), pytest.param((128, 128), marks=pytest.mark.slow)])
def test_attention(name, depths):
    q, k, v = half(2, 70, depths[0]), half(2, 75, depths[0]), half(2, 75, depths[1], seed=1)
    mask = np.arange(75) < np.array([70, 3])[:, None, None]
    assert check_each_variant(emulated.opened(name), "cooperative", ops.attention, q, k, v, mask)


@pytest.mark.slow
@pytest.mark.parametrize("name", emulated.GPUS)
def test_attention_with_dropout_and_its_gradients(name):
    family = "cooperative" if name in WITH_MATRICES else "portable"
    options = {"prefer": f"{family}_attention *", "tolerance": 4e-3}
    found = check(emulated.opened(name), training.trained, *training.operands("float16"), **options)
    assert sum(x.kernel.startswith(f"{family}_attention") for x in found) == 6


def test_the_portable_kernels_that_shuffle_on_64_lanes():
    def normalised(x, weights):
        return ops.rms_norm(x, x.graph.constant(np.ones(768, np.float32))) @ weights

    device, qkv = emulated.opened("subgroups_of_64"), [random(2, 75, 24, seed=n) for n in range(3)]
    assert check_each_variant(device, "rows", ops.softmax, random(7, 388))
    assert check_each_variant(device, "portable", ops.attention, *qkv)
    assert check_each_variant(device, "split", ops.attention, qkv[0][:, :1], *qkv[1:])
    assert check_each_variant(device, "vector", ops.matmul, random(2, 768), random(768, 46))
    check(device, normalised, random(1, 768), random(768, 768))
