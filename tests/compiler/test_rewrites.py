"""A rewrite gives the answer of what it replaces, also at the edges."""

import numpy as np
import pytest

from anygpu import ops
from anygpu.ops import fourier
from tests.checking import build, check, kernels, random


def dequantised(codes, zero, scale=0.01):
    return ops.cast(ops.cast(codes, "int32") - zero, "float32") * scale


@pytest.mark.parametrize(("depth", "is_integer"), [(50_176, False), (33_000, True)])
def test_a_long_product_of_codes_does_not_wrap(device, depth, is_integer):
    a, b = (
        np.random.default_rng(0).integers(225, 235, x, np.uint8) for x in [(9, depth), (depth, 9)]
    )
    dispatches = check(
        device, lambda a, b: dequantised(a, 0) @ dequantised(b, 0), a, b, tolerance=1e-4
    )
    assert ("scalar_product" not in kernels(dispatches)) == is_integer


@pytest.mark.parametrize("zero", [300, -200, 255])
def test_a_zero_point_beyond_a_byte(device, zero):
    def convolved(x, w):
        return ops.conv(dequantised(x, zero), dequantised(w, 3), padding=1)

    check(device, convolved, random(1, 4, 5, 5, dtype="uint8"), random(4, 4, 3, 3, dtype="int8"))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("queries", "keys"), [(37, 20), (2, 20), (2, 5000)])
def test_an_exported_guard_makes_zeros_of_every_nan(device, dtype, queries, keys):
    def guarded(q, k, v):
        weights = ops.softmax(q @ ops.transpose(k))
        return ops.where(ops.is_nan(weights), 0, weights) @ v

    q, k, v = (random(n, 16, dtype=dtype, seed=i) / 4 for i, n in enumerate((queries, keys, keys)))
    q[0, 3] = np.nan
    assert "attention" in check(device, guarded, q, k, v, tolerance=1e-2)[0].kernel
    plain = device.compile(*build(ops.attention, [q, k, v]))(x0=q, x1=k, x2=v)["y0"]
    assert np.isnan(plain[0]).all() and np.isfinite(plain[1]).all()


def test_a_silent_bin_has_a_phase(device):
    """As in Kokoro, whose harmonics can be constant over a frame."""

    def phases(frames):
        spectrum = fourier.dft(frames, onesided=True)
        real, imaginary = (ops.gather(spectrum, frames.graph.constant(n), -1) for n in (0, 1))
        return ops.atan(imaginary / real)

    frames = np.concatenate([np.ones((1, 20, 1)), np.zeros((1, 20, 1)), random(9, 20, 1)])
    frames = frames.astype(np.float32)
    result = device.compile(*build(phases, [frames]))(x0=frames)["y0"]
    spectrum = np.fft.rfft(frames[2:, :, 0])
    assert np.isfinite(result).all()
    np.testing.assert_allclose(result[2:], np.arctan(spectrum.imag / spectrum.real), atol=1e-4)

    zeros = np.zeros(3, np.float32)
    program = device.compile(*build(lambda a, b: ops.atan(a / b), [zeros, zeros]))
    assert np.isnan(program(x0=zeros, x1=zeros)["y0"]).all()
