"""Triangular systems, and a model that solves them in each layer."""

import pytest
import torch
import transformers

from tests.pytorch.parity import DEVICE, assert_as_on_cpu


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("left", [False, True])
def test_large_systems_broadcast_and_have_gradients(upper, left):
    def solve(device):
        a = (torch.randn(2, 1, 75, 75) / 20 + torch.eye(75)).to(device).requires_grad_()
        b = torch.randn((3, 75, 5) if left else (3, 5, 75)).to(device).requires_grad_()
        x = torch.linalg.solve_triangular(a, b, upper=upper, left=left)
        return x, torch.autograd.grad(x.sin().sum(), (a, b))

    assert_as_on_cpu(solve, rtol=1e-4, atol=1e-4)


def test_a_compiled_graph_solves():
    def solve(a, b):
        return torch.linalg.solve_triangular(a.tanh(), b, upper=False).mT.reshape(-1) + 1

    def run(device):
        function = solve if device.type == "cpu" else torch.compile(solve)
        return function(
            (torch.rand(9, 9) / 9 + torch.eye(9)).to(device), torch.ones(9, 2).to(device)
        )

    assert_as_on_cpu(run)


@pytest.mark.parametrize("b", [torch.ones(4, 2), torch.ones(3), torch.ones(2, 3, 1)])
def test_shapes_that_do_not_fit_are_refused(b):
    with pytest.raises(RuntimeError):
        torch.linalg.solve_triangular(torch.ones(5, 3, 3).to(DEVICE), b.to(DEVICE), upper=False)


def test_gated_deltanet_stays_on_the_gpu():
    def run(device):
        heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
        depths = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        config = transformers.AutoConfig.for_model("qwen3_next", hidden_size=16, **heads, **depths)
        layer = transformers.models.qwen3_next.modeling_qwen3_next.Qwen3NextGatedDeltaNet(config, 0)
        with torch.no_grad():
            return layer.to(device)(torch.randn(1, 70, 16).to(device))

    assert_as_on_cpu(run, rtol=1e-4, atol=1e-5)
