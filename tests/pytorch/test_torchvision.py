"""torchvision's operators. It imports only beside PyPI's own PyTorch, as `--newest-torch` has."""

import pytest
import torch
from torch.testing import assert_close

import anygpu.torch

ops = pytest.importorskip("torchvision.ops")
DEVICE = "anygpu"


def boxes(count, side):
    corners = torch.rand(count, 2) * side - 2
    return torch.cat([corners, corners + torch.rand(count, 2) * side / 2], 1)


def check_with_gradients(function, *operands):
    def results(device):
        given = [x.detach().to(device).requires_grad_() for x in operands]
        return (y := function(*given)), torch.autograd.grad(y.sin().sum(), given)

    assert_close(results(DEVICE), results("cpu"), check_device=False, rtol=1e-4, atol=1e-4)
    assert not anygpu.torch.fallbacks()


@pytest.mark.parametrize("count", [0, 1, 300])
def test_nms(count):
    torch.manual_seed(0)
    given = boxes(count, 100).half().float(), torch.rand(count)
    with torch.autocast(DEVICE):
        found = ops.nms(given[0].to(DEVICE).half(), given[1].to(DEVICE), 0.3)
    assert_close(found.cpu(), ops.nms(*given, 0.3))
    assert not anygpu.torch.fallbacks()


@pytest.mark.parametrize(("ratio", "aligned"), [(2, False), (-1, True)])
def test_roi_align(ratio, aligned):
    torch.manual_seed(0)
    regions = torch.cat([torch.randint(2, (9, 1)), boxes(9, 24)], 1)

    def pooled(x):
        return ops.roi_align(x, regions.to(x.device), (3, 2), 0.5, ratio, aligned)

    check_with_gradients(pooled, torch.randn(2, 5, 10, 12))


@pytest.mark.parametrize("masked", [False, True])
def test_deform_conv2d(masked):
    def deformed(x, offset, weight, bias, mask=None):
        return ops.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask)

    torch.manual_seed(0)
    shapes = (2, 4, 7, 8), (2, 24, 4, 6), (6, 2, 3, 2), (6,), *[(2, 12, 4, 6)] * masked
    check_with_gradients(deformed, *map(torch.randn, shapes))
