"""An index that is out of range fails by its operator's name, and the device goes on."""

import pytest
import torch
from torch.nn import functional

import anygpu

X = torch.arange(12.0).reshape(4, 3)
CALLS = {
    "index": lambda x, i: x[i],
    "embedding": lambda x, i: functional.embedding(i, x),
    "scatter": lambda x, i: x.scatter(0, i[:, None], 1.0),
    "nll_loss": lambda x, i: functional.nll_loss(x.T[:2], i),
    "segment_reduce": lambda x, i: torch.segment_reduce(x, "sum", offsets=i),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_bad_index(name):
    def call(index, device):
        return CALLS[name](X.to(device), torch.tensor([0, index], device=device)).cpu()

    for index in (5, -5, 2**32 + 1, 1 - 2**32):
        with pytest.raises(anygpu.InputError, match=f"aten::{name}.*out of range"):
            call(index, "anygpu")
    torch.testing.assert_close(call(1, "anygpu"), call(1, "cpu"))
