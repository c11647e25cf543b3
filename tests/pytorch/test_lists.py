"""Operators on lists of tensors, before and after a list has got a plan of its own."""

import pytest
import torch
from torch import nn, optim

from anygpu.runtime.stream import Stream
from tests.pytorch.parity import DEVICE, assert_as_on_cpu

SHAPES = [(3, 4), (5,), (), (2, 0), (8, 8), (1,)] * 2
TURNS = 5


def tensors(device):
    return [torch.randn(shape).to(device) for shape in SHAPES]


@pytest.mark.parametrize("form", ["foreach", "fused"])
def test_a_step_becomes_a_few_jobs_and_follows_the_rate(form, monkeypatch):
    jobs, add = [], Stream.add
    monkeypatch.setattr(Stream, "add", lambda *args: (jobs.append(args), add(*args)))

    def trained(device):
        weights = [nn.Parameter(x) for x in tensors(device) if x.numel()]
        optimiser = optim.AdamW(weights, 0.1, **{form: True})
        schedule = optim.lr_scheduler.ExponentialLR(optimiser, 0.7)
        for _ in range(TURNS):
            for x in weights:
                x.grad = torch.randn(x.shape).to(device)
            jobs.clear()
            optimiser.step()
            schedule.step()
        return weights

    assert_as_on_cpu(trained)
    assert 0 < len(jobs) <= (2 if form == "fused" else 8)


def test_results_keep_their_types_and_layouts():
    def mapped(device):
        xs = [torch.randn(4, 3).to(device).t(), torch.arange(5).to(device), *tensors(device)]
        return [torch._foreach_mul(xs, [turn + 0.5] * len(xs)) for turn in range(TURNS)]

    assert_as_on_cpu(mapped, check_stride=True)


@pytest.mark.parametrize("step", [4, 2, 0], ids=["apart", "overlapping", "repeated"])
def test_views_of_one_tensor_change_in_order(step):
    def added(device):
        whole, ones = torch.zeros(16).to(device), [torch.ones(4).to(device)] * 3
        for _ in range(TURNS):
            torch._foreach_add_([whole[i * step : i * step + 4] for i in range(3)], ones)
        return whole

    assert_as_on_cpu(added)


def test_a_list_may_span_devices():
    for _ in range(TURNS):
        first, second = torch._foreach_neg([torch.ones(2).to(DEVICE), torch.tensor(2.0)])
        assert (first.tolist(), second.tolist(), second.is_cpu) == ([-1, -1], -2, True)


@pytest.mark.parametrize("bad", [None, 0, 4, len(SHAPES) - 1])
def test_an_overflow_is_found_in_any_gradient(bad):
    for _ in range(TURNS):
        grads, found = [torch.ones(shape).to(DEVICE) for shape in SHAPES], torch.zeros(1).to(DEVICE)
        if bad is not None:
            grads[bad].view(-1)[-1] = torch.inf
        torch._amp_foreach_non_finite_check_and_unscale_(grads, found, found + 0.5)
        assert (found.item(), grads[1].tolist()) == (bad is not None, [0.5] * 5)


@pytest.mark.parametrize("order", [2, 1, torch.inf])
def test_gradients_are_clipped_by_one_list_of_norms(order):
    for _ in range(4):
        found = []
        for device in ("cpu", "anygpu"):
            torch.manual_seed(0)
            weights = [torch.zeros(x, device=device, requires_grad=True) for x in (3, (4, 5), ())]
            for x in weights:
                x.grad = torch.randn(x.shape).to(device)
            total = torch.nn.utils.clip_grad_norm_(weights, 0.5, order)
            found.append([total, *(x.grad for x in weights)])
        torch.testing.assert_close(found[1], found[0], check_device=False)
