"""Fourier transforms, window functions and the mel filter bank."""

import math
from collections.abc import Sequence

import numpy as np

from anygpu import limits, ops
from anygpu.errors import InputError
from anygpu.ir import sizes
from anygpu.ir.graph import Value
from anygpu.onnx import host
from anygpu.onnx.bounds import check_elements
from anygpu.onnx.registry import Context, operator
from anygpu.ops import views


@operator("DFT", since=17)
def dft_by_attribute(
    x: Value, length: Value | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    n = None if length is None else host.size_of(length)
    return ops.dft(x, n, axis, inverse=bool(inverse), onesided=bool(onesided))


@operator("DFT", since=20)
def dft(
    x: Value,
    length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    along = -2 if axis is None else host.int_of(axis)
    return dft_by_attribute(x, length, axis=along, inverse=inverse, onesided=onesided)


@operator("STFT")
def stft(
    signal: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    signal = signal[..., None] if signal.rank == 2 else signal  # as torch exports it
    if signal.rank != 3:
        raise InputError(f"expected (batch, length, 1 or 2), but got {list(signal.shape)}")
    n = signal.shape[1] if window is None else window.size
    n = n if length is None else host.size_of(length)
    frames = views.windows(ops.move_axis(signal, 1, 2), [n], [host.int_of(step)], [1])
    frames = frames if window is None else frames * window
    return ops.dft(ops.move_axis(frames, 1, -1), onesided=bool(onesided))


def _cosine_sum(size: Value, coefficients: Sequence[float], periodic: int, code: int) -> Value:
    n = host.size_of(size)
    angle = ops.iota(size.graph, n, "float32") * (2 * math.pi) / sizes.maximum(n - 1 + periodic, 1)
    # With s = sin²(angle / 2), cos(angle) = 1 - 2s. In powers of s, the ends do not cancel.
    a, b, c = coefficients
    s = ops.sin(0.5 * angle) ** 2
    return ops.cast((a - b + c) + s * ((2 * b - 8 * c) + 8 * c * s), host.dtype_of(code))


@operator("HannWindow")
def hann_window(size: Value, *, output_datatype: int = 1, periodic: int = 1) -> Value:
    return _cosine_sum(size, (0.5, 0.5, 0), periodic, output_datatype)


@operator("HammingWindow")
def hamming_window(
    size: Value,
    *,
    context: Context,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = 1,
    periodic: int = 1,
) -> Value:
    alpha, beta = (alpha, beta) if context.opset >= 29 else (25 / 46, 21 / 46)
    return _cosine_sum(size, (alpha, beta, 0), periodic, output_datatype)


@operator("BlackmanWindow")
def blackman_window(size: Value, *, output_datatype: int = 1, periodic: int = 1) -> Value:
    return _cosine_sum(size, (0.42, 0.5, 0.08), periodic, output_datatype)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    bands: Value, length: Value, rate: Value, low: Value, high: Value, *, output_datatype: int = 1
) -> Value:
    """Its inputs are all settings. The triangles' corners fall on whole frequency bins."""
    count, n = host.int_of(bands), host.int_of(length)
    check_elements([n // 2 + 1, count], limits.MOST_TABLE_ELEMENTS)
    first, last = (
        2595 * math.log10(1 + host.array_of(hertz).item() / 700) for hertz in (low, high)
    )
    mels = np.linspace(first, last, count + 2, endpoint=False)
    corners = np.floor((n + 1) * 700 * (10 ** (mels / 2595) - 1) / host.int_of(rate))
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(n // 2 + 1)[:, None]
    width = np.maximum(np.where(bins < centre, centre - left, right - centre), 1)
    weights = np.maximum(1 - np.abs(bins - centre) / width, 0)
    return bands.graph.table(weights, host.dtype_of(output_datatype))
