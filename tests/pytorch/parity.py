"""Compares what a function gives on the device with what it gives on the CPU."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import anygpu.torch

DEVICE = torch.device("anygpu", 0)


def assert_as_on_cpu(function, **tolerances):
    """`function` takes a device, and draws its random numbers on the CPU."""
    torch.manual_seed(0)
    expected = function(torch.device("cpu"))
    torch.manual_seed(0)
    actual = function(DEVICE)
    assert {x.device for x in tree_leaves(actual) if isinstance(x, torch.Tensor)} == {DEVICE}
    actual = tree_map_only(torch.Tensor, torch.Tensor.cpu, actual)
    torch.testing.assert_close(actual, expected, **tolerances)
    assert not anygpu.torch.fallbacks()
