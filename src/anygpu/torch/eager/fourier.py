"""The three operators that all of `torch.fft` ends in, and those that make complex numbers."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anygpu import ops
from anygpu.ir.graph import Value
from anygpu.ops.fourier import dft
from anygpu.torch.eager import library
from anygpu.torch.eager.foreign.complex_numbers import applied
from anygpu.torch.lowerings.operands import wide
from anygpu.torch.lowerings.registry import aten, composite, lowering


def _result(x: Tensor, axis: int, length: int, inverse: bool, onesided: bool, *_: Any) -> Tensor:
    shape = [*x.shape[:-1], 1 if inverse and onesided else 2]
    shape[axis] = length // 2 + 1 if onesided and not inverse else length
    return x.new_empty(shape)


_TRANSFORM = library.define(
    "dft(Tensor x, int axis, int length, bool inverse, bool onesided, float scale) -> Tensor",
    _result,
)


@lowering(_TRANSFORM)
def _transform(
    x: Value, axis: int, length: int, inverse: bool, onesided: bool, scale: float
) -> Value:
    shape = [x.graph.guards.fix(size) if at == axis else size for at, size in enumerate(x.shape)]
    y = dft(ops.reshape(wide(x), shape), length, axis, inverse=inverse, onesided=onesided)
    return y * (scale * length if inverse else scale)


def _along(
    x: Tensor, axis: int, length: int, normalisation: int, inverse: bool, onesided: bool = False
) -> Tensor:
    """PyTorch's `normalisation` counts the square roots of the length to divide by."""
    scale = math.pow(length, -normalisation / 2)
    return _TRANSFORM(x, axis, length, inverse, onesided, scale)  # type: ignore[no-any-return]


def _over(x: Tensor, axes: Sequence[int], normalisation: int, inverse: bool) -> Tensor:
    for axis in axes:
        x = _along(x, axis, x.shape[axis], normalisation, inverse)
    return x


@composite(aten._fft_c2c)
def _complex_to_complex(
    x: Tensor, axes: Sequence[int], normalisation: int, forward: bool
) -> Tensor:
    return torch.view_as_complex(_over(torch.view_as_real(x), axes, normalisation, not forward))


@composite(aten._fft_r2c)
def _real_to_complex(x: Tensor, axes: Sequence[int], normalisation: int, onesided: bool) -> Tensor:
    y = _along(x.unsqueeze(-1), axes[-1], x.shape[axes[-1]], normalisation, False, onesided)
    return torch.view_as_complex(_over(y, axes[:-1], normalisation, False))


@composite(aten._fft_c2r)
def _complex_to_real(x: Tensor, axes: Sequence[int], normalisation: int, length: int) -> Tensor:
    y = _over(torch.view_as_real(x), axes[:-1], normalisation, True)
    return _along(y, axes[-1], length, normalisation, True, True).squeeze(-1)


def _made(name: str, a: Tensor, b: Tensor) -> Any:
    is_valid = a.dtype == b.dtype and a.dtype in (torch.float16, torch.float32, torch.float64)
    return applied(name, a, b) if is_valid else NotImplemented


composite(aten.complex.default)(functools.partial(_made, "complex"))
composite(aten.polar.default)(functools.partial(_made, "polar"))
