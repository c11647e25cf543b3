"""Operators whose obvious spelling does far more work than their job needs."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import anygpu.torch
from anygpu.runtime.stream import Stream


@pytest.fixture
def operations(monkeypatch):
    added, add = [], Stream.add
    monkeypatch.setattr(Stream, "add", lambda *args: (added.append(args[1]), add(*args)))
    return added


def agree(function, *inputs):
    found = []
    for device in ("cpu", "anygpu"):
        given = [x.detach().to(device).requires_grad_(x.is_floating_point()) for x in inputs]
        (result := function(*given)).sin().sum().backward()
        found.append([result, *(x.grad for x in given)])
    assert_close(found[1], found[0], check_device=False, atol=1e-4, rtol=1e-4)
    assert not anygpu.torch.fallbacks()


@pytest.mark.parametrize(("stride", "gap"), [(1, 60), (2, 61), ((3, 2), (2, 60))])
def test_a_dilation_takes_no_memory(operations, stride, gap):
    def both_ways(x, w):
        y = functional.conv2d(x, w, None, stride, gap, gap)
        return functional.conv_transpose2d(y, w, None, stride, gap, 1, 1, gap)

    agree(both_ways, torch.randn(1, 16, 70, 66), (weights := torch.randn(16, 16, 3, 3) / 30))
    assert max(x.scratch for x in operations) < 900 * weights.nbytes


def test_rows_are_put_whole(operations):
    x, rows = torch.randn(5, 7, 600), torch.randint(-5, 5, (2, 90))
    agree(lambda x, rows: x[rows[0], rows[1]] / 9, x, rows)
    assert max(len(x.plan.loaded.infos) for x in operations) < 7


def test_a_number_is_put_under_a_mask_without_waiting(monkeypatch):
    def put(x, mask):
        (y := x * 1)[mask] = 2
        return y

    x, mask = torch.randn(5, 7, 3), torch.rand(5, 7) < 0.5
    agree(put, x, mask)
    monkeypatch.delattr(Stream, "download")
    put(x.to("anygpu"), mask.to("anygpu"))
