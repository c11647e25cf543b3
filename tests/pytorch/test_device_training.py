"""Optimisers, mixed precision and recurrent networks on the device."""

import copy
import gc

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import rnn

import anygpu.torch
from tests.pytorch.parity import DEVICE, assert_as_on_cpu


def optimised(device, kind, options):
    weights = [nn.Parameter(torch.randn(shape).to(device)) for shape in ((3, 4), (5,))]
    optimiser = kind(weights, lr=0.05, **options)
    for _ in range(3):
        for x in weights:
            x.grad = torch.randn(x.shape).to(device)
        optimiser.step()
        optimiser.load_state_dict(copy.deepcopy(optimiser.state_dict()))
    return weights


@pytest.mark.parametrize(
    "form", [{}, {"foreach": False}, {"foreach": True}, {"fused": True}], ids=str
)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
        (optim.AdamW, {}),
        (optim.SGD, {}),
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ],
)
def test_the_usual_optimisers(kind, options, form):
    assert_as_on_cpu(lambda device: optimised(device, kind, options | form))


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    "name",
    ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"],
)
def test_the_other_optimisers(name, foreach):
    assert_as_on_cpu(lambda device: optimised(device, getattr(optim, name), {"foreach": foreach}))


@pytest.mark.parametrize("foreach", [None, False])
def test_clipping(foreach):
    def clipped(device):
        weights = optimised(device, optim.SGD, {})
        norms = [
            nn.utils.clip_grad_norm_(weights, most, kind, foreach=foreach)
            for most, kind in ((2, 2), (0.5, torch.inf))
        ]
        nn.utils.clip_grad_value_(weights, 0.3, foreach=foreach)
        return norms, [x.grad for x in weights]

    assert_as_on_cpu(clipped)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_narrows_products_and_keeps_sums_wide(dtype):
    torch.manual_seed(0)
    model, x, labels = nn.Linear(8, 4), torch.randn(3, 8), torch.tensor([0, 1, 3])
    expected = torch.autograd.grad(nn.functional.cross_entropy(model(x), labels), model.weight)
    model, x, labels = model.to(DEVICE), x.to(DEVICE), labels.to(DEVICE)
    with torch.autocast("anygpu", dtype):
        y = model(x)
        loss = nn.functional.cross_entropy(y, labels)
        narrow = y, y.relu(), x @ x.t(), y.sum(dtype=dtype), torch.cat([y, y])
        wide = loss, y.softmax(1), y.sum(), y.exp(), y**2, nn.functional.layer_norm(y, (4,))
        assert {each.dtype for each in narrow} == {dtype}
        assert {each.dtype for each in wide} == {torch.float32}
        assert (x.cpu() @ x.cpu().t()).dtype == torch.float32
        with torch.autocast("anygpu", enabled=False):
            assert model(x).dtype == torch.float32
    loss.backward()
    error = 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(model.weight.grad.cpu(), expected[0], atol=error, rtol=error)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_skips_the_step_that_overflows(fused):
    model = nn.Linear(2, 1, bias=False).to(DEVICE)
    nn.init.ones_(model.weight)
    optimiser = optim.AdamW(model.parameters(), 0.25, weight_decay=0, fused=fused)
    scaler = torch.amp.GradScaler("anygpu", init_scale=2.0**16, growth_interval=2)
    history = []
    for _ in range(3):
        optimiser.zero_grad()
        with torch.autocast("anygpu"):
            loss = model(torch.ones(1, 2).to(DEVICE)).sum()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        history.append((round(model.weight[0, 0].item(), 4), scaler.get_scale()))
    assert history == [(1, 2**15), (0.75, 2**15), (0.5, 2**16)]
    assert not anygpu.torch.fallbacks()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.RNN, {"nonlinearity": "relu"}),
        (nn.GRU, {"bidirectional": True}),
        (nn.LSTM, {"num_layers": 2, "proj_size": 2}),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_networks_take_packed_sequences(kind, options):
    def run(device):
        model = kind(3, 4, batch_first=True, **options).to(device)
        x = torch.randn(3, 4, 3).to(device).requires_grad_()
        packed = rnn.pack_padded_sequence(x, [2, 4, 1], batch_first=True, enforce_sorted=False)
        output, state = model(packed)
        padded, lengths = rnn.pad_packed_sequence(output, batch_first=True)
        whole = model(x)[0]
        (padded * whole).sum().backward()
        return padded, lengths.tolist(), state, whole, x.grad, [p.grad for p in model.parameters()]

    assert_as_on_cpu(run, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_recurrent_networks_run_under_autocast(kind):
    model, x = kind(3, 4), torch.randn(2, 3, 3)
    expected = model(x)[0]
    with torch.autocast("anygpu"):
        output = model.to(DEVICE)(x.to(DEVICE))[0]
    output.sum().backward()
    torch.testing.assert_close(output.float().cpu(), expected, atol=3e-3, rtol=0)
    assert model.weight_hh_l0.grad.dtype == torch.float32


def test_many_steps_take_no_more_memory_than_a_few():
    model = nn.Linear(8, 4).to(DEVICE)
    optimiser = optim.AdamW(model.parameters())

    def figures_after(steps):
        for _ in range(steps):
            optimiser.zero_grad()
            model(torch.randn(3, 8).to(DEVICE)).sum().backward()
            optimiser.step()
        torch.anygpu.synchronize()
        return torch.anygpu.memory_allocated(), torch.anygpu.memory_reserved()

    gc.collect()
    gc.disable()  # since a tensor's memory must not have to wait for the collector
    try:
        assert figures_after(5) == figures_after(100)
    finally:
        gc.enable()
