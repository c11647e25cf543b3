"""Recurrent layers, each of which is one operator."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import anygpu.torch
from anygpu.runtime.stream import Stream
from anygpu.torch.eager import recurrent

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 6, 2, bidirectional=True, batch_first=True),
    "wide lstm": lambda: nn.LSTM(5, 132, bias=False),
    "gru": lambda: nn.GRU(5, 7, bidirectional=True),
    "tanh": lambda: nn.RNN(5, 6),
    "relu": lambda: nn.RNN(5, 6, nonlinearity="relu"),
}


def agree(name, run, steps=9, **tolerances):
    """The results of `run`, and the gradients of the input, the initial state and the weights."""
    torch.manual_seed(0)
    layer, found = LAYERS[name](), []
    x = torch.randn(3, steps, 5).transpose(0, 1 - layer.batch_first)
    states = [torch.randn_like(y) for y in tree_leaves(layer(x)[1])]
    for device in ("cpu", "anygpu"):
        own = copy.deepcopy(layer).to(device)
        given = [y.detach().to(device).requires_grad_() for y in (x, *states)]
        results = tree_leaves(run(own, given[0], given[1:] if len(states) > 1 else given[1]))
        sum(y.sin().sum() for y in results).backward()
        found.append([*results, *(y.grad for y in (*given, *own.parameters()))])
    assert_close(
        found[1], found[0], check_device=False, **{"atol": 2e-5, "rtol": 1e-4} | tolerances
    )
    assert not anygpu.torch.fallbacks()


def plainly(layer, x, state):
    return layer(x, state)


@pytest.mark.parametrize("name", LAYERS)
def test_it_matches_the_cpu(name):
    agree(name, plainly)


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_packed_sequences(name):
    def run(layer, x, state):
        packed = rnn.pack_padded_sequence(x, [4, 9, 1], layer.batch_first, enforce_sorted=False)
        output, ends = layer(packed, state)
        return output.data, ends

    agree(name, run)


def test_a_long_sequence_takes_several_launches_and_operators(monkeypatch):
    monkeypatch.setattr(recurrent, "_MOST_STEPS", 200)
    agree("gru", plainly, 300, atol=2e-4)


def test_second_derivatives():
    def run(layer, x, state):
        return torch.autograd.grad(layer(x, state)[0].square().sum(), x, create_graph=True)

    agree("gru", run, 3)


def test_its_calls_do_not_grow_with_the_length(monkeypatch):
    layer, calls, add = LAYERS["lstm"]().to("anygpu"), [], Stream.add
    monkeypatch.setattr(Stream, "add", lambda *args: calls.append(add(*args)))

    def count(steps):
        calls.clear(), layer.zero_grad()
        layer(torch.randn(3, steps, 5).to("anygpu"))[0].sum().backward()
        return len(calls)

    assert count(9) == count(12)


def test_dropout_comes_only_between_layers():
    layer, x = nn.GRU(5, 7, 2, dropout=1.0), torch.randn(9, 3, 5)
    expected = layer(x)
    assert_close(layer.to("anygpu")(x.to("anygpu")), expected, check_device=False)
