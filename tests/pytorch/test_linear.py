"""`linear`, which is one launch each way unless something needs to see its parts."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.functional import linear
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from anygpu.runtime.stream import Stream
from tests.pytorch.parity import DEVICE, assert_as_on_cpu

ROUNDED = {"rtol": 2e-2, "atol": 5e-2}


def operands(device, trained=(True, True, True)):
    pairs = zip([(2, 5, 16), (8, 16), (8,)], trained, strict=True)
    return [torch.randn(shape).to(device).requires_grad_(asked) for shape, asked in pairs]


def narrowed(device, enabled=True):
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


@pytest.fixture
def launches(monkeypatch):
    """The number of dispatches in each."""
    found, add = [], Stream.add

    def counted(stream, operation, *others):
        found.append(len(operation.plan.loaded.infos))
        add(stream, operation, *others)

    monkeypatch.setattr(Stream, "add", counted)
    return found


@pytest.mark.parametrize("casts", [False, True])
@pytest.mark.parametrize(
    "trained", [(True, True, True), (True, False, False), (False, True, False)]
)
def test_it_is_one_launch_each_way(casts, trained, launches):
    def step(device):
        given = operands(device, trained)
        with narrowed(device, casts):
            y = linear(*given)
        grad = torch.randn(y.shape).to(y.dtype).to(device)
        return y, torch.autograd.grad(y, [x for x in given if x.requires_grad], grad)

    assert_as_on_cpu(step, **ROUNDED if casts else {})
    assert len(launches) == 2


def test_operands_and_gradients_in_any_layout():
    def step(device):
        x, weight, _ = operands(device)
        y = linear(x.transpose(0, 1)[1:], weight.T.contiguous().T).relu_()
        with torch.inference_mode():
            last = linear(x[:, -1:], weight)
        return y, last, torch.autograd.grad(y.sum() + linear(x, weight).sum(), (x, weight))

    assert_as_on_cpu(step)


def test_an_inputs_gradient_alone_costs_none_of_the_weights(launches):
    x, *others = operands(DEVICE)
    y = linear(x, *others)
    torch.autograd.grad(y, x, y.detach())
    assert launches == [1, 1]


def test_autocast_saves_its_own_copies():
    def step(device):
        x, weight, bias = operands(device)
        stream = x * 1
        with narrowed(device):
            stream += linear(stream, weight, bias).sum(-1, keepdim=True)
        return torch.autograd.grad(stream.sum(), (x, weight))

    assert_as_on_cpu(step, **ROUNDED)


@pytest.mark.parametrize("casts", [False, True])
def test_second_derivatives(casts):
    def step(device):
        given = operands(device)
        with narrowed(device, casts):
            y = linear(*given)
        first = torch.autograd.grad((y.float() / 8).square().sum(), given, create_graph=True)
        return torch.autograd.grad(sum(x.square().mean() for x in first), given)

    assert_as_on_cpu(step, **ROUNDED if casts else {})


def test_transforms_of_it():
    def step(device):
        x, weight, bias = operands(device)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x.flip(0))
            tangent = forward_ad.unpack_dual(linear(dual, weight, bias)).tangent
        y, grads = linear(x, weight, bias), torch.randn(3, 2, 5, 8).to(device)
        batched = torch.autograd.grad(y, weight, grads, is_grads_batched=True)
        again = checkpoint(linear, x, weight, bias, use_reentrant=False)
        mapped = torch.vmap(linear, (0, None))(x, weight)
        negated = linear(torch._neg_view(x), weight)
        return tangent, batched, mapped, negated, torch.autograd.grad(again.sum(), weight)

    assert_as_on_cpu(step)


def test_a_mode_sees_the_products():
    with FlopCounterMode(display=False) as counter:
        linear(*operands(DEVICE)).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 10 * 16 * 8


def test_what_does_not_fit_is_refused_as_on_the_cpu():
    x, weight, bias = operands(DEVICE)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        linear(x[..., 1:], weight)
    with pytest.raises(RuntimeError, match="dtype"):
        linear(x.half(), weight, bias)
    with pytest.raises(RuntimeError, match="device"):
        linear(x, weight.cpu())
    assert_close(linear(x[0, 0], weight, bias), linear(x, weight, bias)[0, 0])


def test_16_bit_operands_can_give_a_float32_product():
    a, b, c = torch.full((2, 3, 40), 250.0), torch.full((2, 40, 5), 251.0), torch.rand(5)
    x, y, z = a.half().to("anygpu"), b.half().to("anygpu"), c.to("anygpu")
    found = torch.bmm(x, y, torch.float32), torch.addmm(z, x[0], y[0], torch.float32, alpha=2)
    torch.testing.assert_close([each.cpu() for each in found], [a @ b, c + 2 * a[0] @ b[0]])
