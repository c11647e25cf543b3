"""Eager calls at sizes that have not come before."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from anygpu.runtime import batch
from anygpu.torch.tracing import routine
from tests.pytorch import programs

DEVICE = "anygpu"


def step(layer, length):
    x = torch.randn(5, length, 16, generator=torch.Generator().manual_seed(length))
    y = layer(x.to(layer.linear1.weight.device))
    return y, torch.autograd.grad(y.sin().sum(), [*layer.parameters()])


def test_a_new_length_compiles_nothing_and_is_right(monkeypatch):
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True)
    expected = step(layer, 131)
    step(layer.to(DEVICE), 129)
    monkeypatch.setattr(routine.Compiled, "__init__", None)
    assert_close(step(layer, 131), expected, check_device=False, rtol=1e-4, atol=1e-3)


def test_sizes_that_no_longer_fit_each_other_are_refused():
    def ones(*shape):
        return torch.ones(shape, device=DEVICE)

    assert (ones(7, 9) + ones(9)).shape == (7, 9) and ones(9).kthvalue(7).values == 1
    with pytest.raises(RuntimeError, match="must match"):
        ones(7, 9) + ones(11)
    with pytest.raises(RuntimeError, match="out of range"):
        ones(5).kthvalue(7)
    with pytest.raises(RuntimeError, match="out of bounds"):
        ones(5).as_strided((6,), (1,))


def test_no_bit_of_a_result_depends_on_the_sizes_before_it(tmp_path):
    source = """
        import sys, torch, anygpu.torch

        for length in map(int, sys.argv[1:]):
            x = torch.linspace(-1, 2, length * 24).sin().view(length, 24).to("anygpu")
            results = x.T @ x, x.sum(0), x.sum()
        print([x.tolist() for x in results])
    """
    orders = [1001], [259, 601, 1001]
    first, second = (programs.run(source, tmp_path, arguments=x)[0] for x in orders)
    assert first == second


def test_only_operators_that_share_written_memory_wait_for_each_other(monkeypatch):
    found, usual = [], batch.barriers
    monkeypatch.setattr(
        "anygpu.runtime.stream.barriers", lambda x: found.extend(usual(x)) or usual(x)
    )
    x = torch.ones(8, device=DEVICE)
    torch.accelerator.synchronize()
    found.clear()
    a, b = x + 1, x * 3
    total = a + b
    a.neg_()
    assert total.tolist() == [5] * 8 and found == [False, False, True, True]
