"""`scaled_dot_product_attention` and its gradients."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.testing import assert_close

HIDDEN = torch.rand(2, 1, 37, 45, generator=torch.Generator().manual_seed(0)) > 0.4
HIDDEN[0, 0, 3] = False

CASES = {
    "plain": (4, {}),
    "causal": (4, {"is_causal": True, "scale": 0.3}),
    "a query with no key": (4, {"attn_mask": HIDDEN}),
    "added": (4, {"attn_mask": HIDDEN[1, 0].float()}),
    "grouped": (2, {"enable_gqa": True}),
}


def with_gradients(operands, weights, device, dtype, **options):
    given = [x.to(device, dtype, copy=True).requires_grad_() for x in operands]
    options = {k: x.to(device) if isinstance(x, torch.Tensor) else x for k, x in options.items()}
    y = attention(*(x.transpose(1, 2) for x in given), **options)
    y.backward(weights.to(device, dtype))
    return [x.detach().float().cpu() for x in (y, *(x.grad for x in given))]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-2)])
@pytest.mark.parametrize("case", CASES)
def test_it_matches_the_cpu(case, dtype, tolerance):
    torch.manual_seed(0)
    heads, options = CASES[case]
    shapes = [(2, 37, 4, 16), (2, 45, heads, 16), (2, 45, heads, 16), (2, 4, 37, 16)]
    *operands, weights = (torch.randn(shape).half() for shape in shapes)
    found = with_gradients(operands, weights, "anygpu", dtype, **options)
    expected = with_gradients(operands, weights, "cpu", torch.float32, **options)
    assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gradients_stay_accurate_where_one_key_has_nearly_all_the_weight(dtype):
    torch.manual_seed(0)
    k = torch.eye(16)[None, :, None]
    operands = [x.to(dtype) for x in (40 * k, k, torch.randn(1, 16, 1, 16))]
    weights = torch.randn(1, 1, 16, 16).to(dtype)
    found = with_gradients(operands, weights, "anygpu", dtype)
    expected = with_gradients(operands, weights, "cpu", torch.float64)
    for x, right in zip(found, expected, strict=True):
        assert_close(x, right, rtol=0, atol=0.01 * right.abs().max().item())


def test_backward_drops_what_forward_dropped():
    torch.manual_seed(0)
    q, k = (torch.randn(1, 2, 32, 8, device="anygpu", requires_grad=True) for _ in range(2))
    v = torch.eye(32, device="anygpu").repeat(1, 2, 1, 1).requires_grad_()
    y, weights = attention(q, k, v, dropout_p=0.25), torch.randn_like(v)
    kept = y != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.05)
    expected = ((q @ k.mT / 8**0.5).softmax(-1) * kept / 0.75) @ v
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(x, (q, k, v), weights) for x in (y, expected)))


def test_forward_mode_keeps_its_tangent():
    q = torch.linspace(-1, 1, 24).view(1, 2, 3, 4)
    with sdpa_kernel(SDPBackend.MATH):
        _, expected = torch.func.jvp(lambda x: attention(x, q, q), (q,), (q,))
    with forward_ad.dual_level():
        q = q.to("anygpu")
        found = forward_ad.unpack_dual(attention(forward_ad.make_dual(q, q), q, q)).tangent
    assert_close(found.cpu(), expected)


def test_a_second_derivative_needs_the_math_backend():
    def twice(device):
        q = torch.linspace(-1, 1, 24, device=device).view(1, 2, 3, 4).requires_grad_()
        (grad,) = torch.autograd.grad(attention(q, q, q).square().sum(), q, create_graph=True)
        grad.square().sum().backward()
        return q.grad.cpu()

    with pytest.raises(RuntimeError, match="twice"):
        twice("anygpu")
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(twice("anygpu"), twice("cpu"), rtol=1e-4, atol=1e-5)
