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


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64])
def test_a_write_in_place_costs_nothing_for_the_rest(operations, dtype):
    def write(cache, at, new):
        cache.index_copy_(2, at, new).index_add_(2, at + 1, new)
        cache[at[:1] % 2] = 7
        return cache[:, 1:].scatter_(2, at.view(1, 1, -1, 1), 9)._base

    given = [torch.randn(2, 3, 50, 8).to(dtype), torch.tensor([40, 3]), torch.ones(2, 3, 2, 8)]
    given[2] = given[2].to(dtype)
    ours = [x.to("anygpu") for x in given]
    assert_close(write(*ours).cpu(), write(*given))
    operations.clear()
    ours[0].index_copy_(2, *ours[1:])
    assert [(x.scratch < ours[0].nbytes, len(x.plan.loaded.infos)) for x in operations] == [(1, 3)]


@pytest.mark.parametrize("largest", [True, False])
def test_the_first_few_are_found_without_sorting_all(operations, largest):
    x = torch.randn(70_001, 2).round(decimals=1)
    x[5:, 1], x[9, 0] = -torch.inf if largest else torch.nan, torch.nan
    values, places = x.to("anygpu").topk(11, 0, largest)
    expected = x.sort(dim=0, descending=largest, stable=True)
    assert_close((values, places), [y[:11] for y in expected], check_device=False, equal_nan=True)
    assert max(y.scratch for y in operations) < x.nbytes / 4


@pytest.mark.parametrize("stride", [1, 2])
def test_a_wide_average_takes_no_memory_for_its_taps(operations, stride):
    agree(lambda x: functional.avg_pool1d(x, 61, stride, 30), x := torch.randn(8, 30, 200))
    assert max(y.scratch for y in operations) < 3 * x.nbytes
