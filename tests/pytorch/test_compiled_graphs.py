"""`torch.compile(backend="anygpu")`: sizes, views, writes, and what lies between segments."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import anygpu
from anygpu.runtime.stream import Stream
from anygpu.torch.compile import partition
from anygpu.torch.tracing.routine import Compiled


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


def counter(monkeypatch, owner, name):
    calls, usual = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: (calls.append(a), usual(*a, **k))[1])
    return calls


def compiled(function, **options):
    return torch.compile(function, backend="anygpu", fullgraph=True, **options)


def agree(function, ours, *inputs):
    """Results, gradients and what becomes of the inputs."""
    found = []
    for device, call in (("cpu", function), ("anygpu", ours)):
        given = [x.detach().to(device, copy=True).requires_grad_(x.requires_grad) for x in inputs]
        results = call(*given)
        results = results if isinstance(results, tuple) else (results,)
        if losses := [x.sin().sum() for x in results if getattr(x, "requires_grad", False)]:
            sum(losses).backward()
        found.append([*results, *given, *(x.grad for x in given)])
    assert_close(found[1], found[0], check_device=False, check_stride=False, rtol=1e-4, atol=1e-5)


def test_new_sizes_compile_nothing(monkeypatch):
    def function(x, w):
        y = functional.layer_norm(x @ w, [8])[:, 1:]
        heads = y.view(*y.shape[:2], 2, 4).transpose(1, 2)
        y = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return y.flatten(0, 2).sum(0) / x.shape[1] + torch.arange(x.shape[0], device=x.device).sum()

    ours, w = compiled(function), torch.randn(6, 8, requires_grad=True)
    programs = counter(monkeypatch, Compiled, "__init__")
    for turn, (batch, length) in enumerate([(2, 5), (3, 7), (5, 4), (4, 9)]):
        x = torch.randn(batch, length, 6, requires_grad=True)
        agree(function, ours, x, w)
        programs.clear()
        ours(x.to("anygpu")[:, :-1].contiguous().detach().requires_grad_(), w.to("anygpu"))
        assert turn < 2 or not [x for x in programs if len(x[1].orders) > 1]


def test_a_convolutional_network_takes_any_size():
    layers = nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.ConvTranspose2d(4, 2, 2, 2))
    on_device = copy.deepcopy(model).to("anygpu")
    ours = compiled(on_device, dynamic=True)
    for shape in [(2, 3, 12, 9), (5, 3, 8, 14)]:
        agree(model, ours, torch.randn(shape, requires_grad=True))
    assert_close(on_device.state_dict(), model.state_dict(), check_device=False)
    for a, b in zip(on_device.parameters(), model.parameters(), strict=True):
        assert_close(a.grad.cpu(), b.grad, rtol=1e-4, atol=1e-4)


def test_a_graph_is_one_job(monkeypatch):
    ours, x = compiled(lambda x: (x @ x.T).softmax(1).sum(0) * 2), torch.ones(3, 4).to("anygpu")
    jobs = counter(monkeypatch, Stream, "add")
    assert ours(x).tolist() == pytest.approx([2, 2, 2])
    assert len(jobs) == 1


def layers(x, *weights):
    for w in weights:
        x = functional.linear(x.transpose(0, 1).contiguous(), w).tanh()
    return x


def test_no_view_is_saved_for_backward():
    saved = []
    given = [torch.randn(x, device="anygpu", requires_grad=True) for x in ((3, 4, 8), (8, 8))]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(layers)(*given, given[1])
    assert given[1].data_ptr() in map(torch.Tensor.data_ptr, saved)
    assert all(x.is_contiguous() for x in saved if x.data_ptr() == given[1].data_ptr())


def test_gradients_take_the_memory_of_spent_activations(monkeypatch):
    monkeypatch.setattr(partition, "_SMALLEST_RELEASE", 1)
    given = [torch.randn(8, 8, 64), *(torch.randn(12, 64, 64) / 8)]
    agree(layers, ours := compiled(layers), *(x.requires_grad_() for x in given))
    loss = ours(*(x.detach().to("anygpu").requires_grad_() for x in given)).sum()
    torch.anygpu.reset_peak_memory_stats()
    before = torch.anygpu.memory_allocated()
    loss.backward()
    assert torch.anygpu.max_memory_allocated() - before < sum(x.nbytes for x in given) / 2


def test_outputs_are_the_views_that_they_were():
    def function(x):
        y = x * 2
        return y, y[1:], x.t(), x.shape[0] + y.shape[1]

    x = torch.arange(6.0).view(2, 3).to("anygpu")
    y, rows, turned, size = compiled(function, dynamic=True)(x)
    rows.zero_()
    turned[0, 0] = 7
    assert (y.tolist(), x[0, 0].item(), size) == ([[0, 2, 4], [0, 0, 0]], 7, 5)


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old + 1)
    return a + b


def write_to_views(a, b):
    a[1:, ::2] += b[0, :2]
    b.t().mul_(a.t())
    return a.sum()


def read_between_segments(a, b):
    kept = torch.as_strided(a.exp(), (2, 2), (1, 4)).sum()
    a.add_(kept)
    return torch.as_strided(b * a, (2,), (5,)), a


@pytest.mark.parametrize("function", [swap, write_to_views, read_between_segments])
def test_inputs_change_as_they_would(function):
    agree(function, compiled(function), torch.randn(3, 4), torch.randn(4, 3).t())


def test_the_cpu_runs_what_is_lacking_between_segments():
    def function(x):
        return torch.linalg.inv(x @ x.T + torch.eye(3, device=x.device)).tanh()

    with pytest.warns(anygpu.FallbackWarning, match="linalg_inv"):
        agree(function, compiled(function), torch.randn(3, 3, requires_grad=True))


def test_tensors_of_the_cpu_take_part():
    ours = compiled(lambda x, scale: (x * (scale + 1), scale * 2))
    for number in (2.0, 3.0):
        y, doubled = ours(torch.ones(2, device="anygpu"), torch.tensor(number))
        assert (y.tolist(), doubled.item(), doubled.is_cpu) == ([number + 1] * 2, 2 * number, True)


def test_dropout_is_fresh_seeded_and_the_same_in_backward():
    ours = compiled(lambda x: (functional.dropout(x), functional.dropout(x)))
    x = torch.ones(4000, device="anygpu", requires_grad=True)
    torch.manual_seed(1)
    (a, b), (c, _) = ours(x), ours(x)
    a.sum().backward()
    torch.manual_seed(1)
    assert torch.equal(x.grad, a) and torch.equal(ours(x)[0], a)
    for other in (b, c):
        assert (a == other).float().mean().item() == pytest.approx(0.5, abs=0.05)


def test_a_bad_index_fails_at_the_next_wait():
    ours = compiled(lambda table, index: functional.embedding(index, table) + 1)
    with pytest.raises(anygpu.InputError, match="out of range"):
        ours(torch.ones(3, 2, device="anygpu"), torch.tensor([3], device="anygpu")).cpu()


def test_a_changing_rate_compiles_no_new_optimiser(monkeypatch):
    found = []
    for device in ("cpu", "anygpu"):
        weights = torch.arange(4.0, device=device).requires_grad_()
        optimiser = torch.optim.AdamW([weights], torch.tensor(0.1))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.5)
        step = (
            optimiser.step if device == "cpu" else torch.compile(optimiser.step, backend="anygpu")
        )
        for turn in range(4):
            weights.grad = weights.detach().cos()
            programs = counter(monkeypatch, Compiled, "__init__") if turn == 2 else []
            step()
            schedule.step()
            assert not programs
        found.append(weights.detach().cpu())
    assert_close(*found)
