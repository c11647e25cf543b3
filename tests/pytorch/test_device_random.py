"""Seeds, states and generators."""

import copy
import pickle

import pytest
import scipy.stats
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import anygpu
from tests.pytorch.parity import DEVICE


def draw(generator=None):
    return torch.randn(8, device=DEVICE, generator=generator).tolist()


def test_a_seed_or_a_state_repeats_the_numbers():
    torch.manual_seed(1)
    first, state, second = draw(), torch.anygpu.get_rng_state(), draw()
    assert first != second and torch.anygpu.initial_seed() == 1
    torch.anygpu.manual_seed(1)
    assert draw() == first
    torch.manual_seed(2)
    assert draw() not in (first, second)
    torch.anygpu.set_rng_state(state)
    assert draw() == second
    with pytest.raises(anygpu.InputError, match="uint8"):
        torch.anygpu.set_rng_state(torch.get_rng_state())


def test_the_cpus_numbers_are_left_alone():
    state = torch.get_rng_state()
    draw()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("fill", "distribution"),
    [("uniform_", "uniform"), ("normal_", "norm"), ("exponential_", "expon")],
)
def test_the_numbers_follow_their_distribution_and_not_each_other(fill, distribution):
    torch.manual_seed(0)
    a, b = (getattr(torch.empty(50_000, device=DEVICE), fill)().cpu() for _ in range(2))
    assert scipy.stats.kstest(a, distribution).pvalue > 1e-3
    assert scipy.stats.pearsonr(a, b).pvalue > 1e-3
    assert scipy.stats.pearsonr(a[1:], a[:-1]).pvalue > 1e-3


def test_discrete_numbers_have_their_frequencies():
    torch.manual_seed(0)
    counts = torch.randint(3, 10, (70_000,), device=DEVICE).cpu().bincount()
    assert counts[:3].sum() == 0 and scipy.stats.chisquare(counts[3:]).pvalue > 1e-3
    kept = nn.functional.dropout(torch.ones(50_000).to(DEVICE), 0.75).cpu()
    assert kept.unique().tolist() == [0, 4]
    assert scipy.stats.binomtest(int(kept.count_nonzero()), 50_000, 0.25).pvalue > 1e-3


def test_fork_rng_puts_the_state_back():
    with torch.random.fork_rng(device_type="anygpu"):
        inside = draw()
    assert draw() == inside


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_drops_the_same_elements_again(reentrant):
    x = torch.ones(256).to(DEVICE).requires_grad_()
    y = checkpoint(nn.functional.dropout, x, use_reentrant=reentrant)
    y.sum().backward()
    assert x.grad.tolist() == y.tolist() and set(y.tolist()) == {0, 2}


@pytest.mark.parametrize("device", ["anygpu", DEVICE, "cpu"], ids=str)
def test_a_generator_has_a_sequence_of_its_own(device):
    generator = torch.Generator(device=device).manual_seed(3)
    assert isinstance(generator, torch.Generator)
    assert generator.device.type == torch.device(device).type
    default = torch.anygpu.get_rng_state()
    first, state = draw(generator), generator.get_state()
    copies = (
        generator.clone_state(),
        copy.deepcopy(generator),
        pickle.loads(pickle.dumps(generator)),
    )
    second = draw(generator)
    assert first != second == draw(generator.set_state(state))
    assert [(x.device, draw(x)) for x in copies] == [(generator.device, second)] * 3
    assert draw(generator.manual_seed(3)) == first
    assert torch.equal(torch.anygpu.get_rng_state(), default)


def test_the_cpus_generators_are_as_they_were():
    class Mine(torch.Generator):
        pass

    assert type(torch.Generator()) is type(torch.default_generator)
    assert isinstance(torch.default_generator, torch.Generator | None)
    assert isinstance(Mine(), Mine) and not isinstance(torch.Generator(), Mine)
    assert issubclass(Mine, torch.Generator) and not isinstance(1, torch.Generator)


@pytest.mark.skipif(not hasattr(torch.accelerator, "random"), reason="PyTorch 2.14 added it")
def test_the_accelerators_random_state_is_the_devices():
    torch.manual_seed(3)
    state, first = torch.accelerator.random.get_rng_state(), draw()
    torch.anygpu.set_rng_state(state)
    assert draw() == first and torch.accelerator.random.initial_seed() == 3
