"""Complex numbers and floats of 8 bits. OpInfo covers each operator on the first."""

import pytest
import torch
from torch.testing import assert_close

import anygpu.torch

DEVICE = "anygpu"


def check(function, *operands, **tolerances):
    found = function(*(x.to(DEVICE) for x in operands))
    assert_close(found, function(*operands), check_device=False, equal_nan=True, **tolerances)
    assert not anygpu.torch.fallbacks()


def test_lazy_signs_are_kept():
    def views(z):
        negated = z.conj().imag
        written = z.clone()
        written.conj().imag.copy_(z.real)
        return negated.clone(), negated.cpu(), negated.sum(), negated.half(), z.conj() + 0, written

    check(views, torch.tensor([1 + 2j, 3 - 4j]))


def test_rotary_embedding_in_complex_numbers_and_its_gradient():
    def rotated(x, angles):
        x = x.detach().requires_grad_()
        y = torch.view_as_complex(x) * torch.polar(torch.ones_like(angles), angles)
        return y, torch.autograd.grad((y.imag * y.abs()).sum(), x)

    check(rotated, torch.randn(3, 6, 2), torch.randn(6))


@pytest.mark.parametrize("length", [7, 2048])
def test_fourier_transforms(length):
    def transforms(x):
        half = torch.fft.rfft(x, norm="ortho")
        return half, torch.fft.irfft(half, length, norm="ortho"), torch.fft.ifft2(half)

    check(transforms, torch.randn(3, length), rtol=1e-5, atol=1e-5)


def test_autocast_transforms_in_float32():
    x = torch.ones(4, 4, device=DEVICE)
    with torch.autocast(DEVICE):
        assert torch.fft.rfft(x @ x).tolist() == [[16, 0, 0]] * 4


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz])
def test_float8_converts_as_on_the_cpu(dtype):
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    halfway = (every.float()[1:] + every.float()[:-1]) / 2
    near = torch.cat([halfway, halfway * (1 + 2e-7), halfway * (1 - 2e-7), every.float() * 1.5])
    check(lambda x: (x.bfloat16(), torch.cat([x[9:], x[:3]]).float()), every, rtol=0, atol=0)
    check(lambda x: x.to(dtype).float(), near, rtol=0, atol=0)


def test_a_scaled_product_of_float8():
    a, b = (torch.randn(16, 32).to(torch.float8_e4m3fn) for _ in range(2))
    scale = torch.tensor(0.5, device=DEVICE)
    found = torch._scaled_mm(a.to(DEVICE), b.to(DEVICE).T, scale, scale, out_dtype=torch.float32)
    assert_close(found.cpu(), a.float() @ b.float().T / 4)
    assert not anygpu.torch.fallbacks()
