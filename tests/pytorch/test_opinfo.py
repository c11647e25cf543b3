"""A seeded sample of PyTorch's OpInfo suite. `python -m tests.pytorch.opinfo` runs all of it."""

import functools
import random

import pytest
import torch

from tests.pytorch.opinfo import checks, entries, judging

ENTRIES = entries.entries(torch.float32)
ALWAYS = [
    *("nn.functional.conv2d", "nn.functional.layer_norm", "nn.functional.embedding", "addmm"),
    *("nn.functional.scaled_dot_product_attention", "native_batch_norm", "searchsorted"),
    *("linalg.inv", "fft.rfft", "sparse.sampled_addmm"),
]
SAMPLE = sorted({*ALWAYS, *random.Random(0).sample(sorted(ENTRIES), 70)})


@pytest.mark.parametrize("name", SAMPLE)
def test_an_entry(name):
    allowed = {"absent", "passed"}
    if name in entries.excluded() or name in entries.known_failures():
        allowed |= {"fallback", "refused"}
    outcomes = checks.check(ENTRIES[name], torch.float32, most=2)
    assert all(outcome.state in allowed for outcome in outcomes.values()), outcomes


def test_the_lists_name_real_entries():
    assert entries.excluded() | entries.known_failures().keys() <= ENTRIES.keys()


def test_a_small_error_is_wrong_and_a_long_sums_rounding_is_not():
    tolerances = functools.partial(entries.tolerances, ENTRIES["add"])
    exact = torch.tensor([100.0], dtype=torch.float64)
    noisy = [[exact], [exact + 1e-3]]
    judging.close([exact.float() + 1e-3], [exact.float()], tolerances, lambda: noisy)
    with pytest.raises(judging.Wrong):
        judging.close([exact.float() + 1e-3], [exact.float()], tolerances, lambda: noisy[:1])
