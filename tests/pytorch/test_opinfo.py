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
SAMPLE = sorted({*ALWAYS, *random.Random(0).sample(sorted(ENTRIES), 40)})


def sample_of(dtype):
    names = sorted(entries.entries(dtype).keys() - entries.known_failures(dtype).keys())
    return [(name, dtype) for name in random.Random(str(dtype)).sample(names, 10)]


CASES = [(name, torch.float32) for name in SAMPLE]
CASES += [x for each in (torch.float16, torch.bfloat16, torch.complex64) for x in sample_of(each)]


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_an_entry(name, dtype):
    allowed = {"absent", "passed"}
    if name in entries.excluded() or name in entries.known_failures(dtype):
        allowed |= {"fallback", "refused"}
    outcomes = checks.check(entries.entries(dtype)[name], dtype, most=2)
    assert all(outcome.state in allowed for outcome in outcomes.values()), outcomes


def test_attentions_gradients_cancel_where_one_key_has_all_the_weight():
    entry = ENTRIES["nn.functional.scaled_dot_product_attention"]
    outcomes = checks.check(entry, torch.float32, share=slice(4))
    assert outcomes["backward"].state == "passed", outcomes


def test_the_lists_name_real_entries():
    known = entries.known_failures(torch.float16) | entries.known_failures(torch.complex64)
    absent = (entries.excluded() | known.keys()) - ENTRIES.keys()
    assert absent <= {*entries.listed("excluded.toml")["in_some_releases"]}


def test_a_small_error_is_wrong_and_a_long_sums_rounding_is_not():
    tolerances = functools.partial(entries.tolerances, ENTRIES["add"])
    exact = torch.tensor([100.0], dtype=torch.float64)
    noisy = [[exact], [exact + 1e-3]]
    judging.close([exact.float() + 1e-3], [exact.float()], tolerances, lambda: noisy)
    with pytest.raises(judging.Wrong):
        judging.close([exact.float() + 1e-3], [exact.float()], tolerances, lambda: noisy[:1])
