"""`scaled_dot_product_attention` as one operator each way, which saves no scores for backward."""

from typing import Any

import torch
from torch import Tensor

from anygpu import ops
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.ops import attend
from anygpu.ops.attend_training import TrainedAttention
from anygpu.torch.dtypes import USUAL_FLOATS
from anygpu.torch.eager import library
from anygpu.torch.lowerings.registry import DISTRUSTED, lowering
from anygpu.torch.runtime import context

aten = torch.ops.aten

_SETTINGS = "Tensor? mask, bool causal, float scale, float dropout, Tensor? key"


def _like_output(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    """As the queries, whose heads usually lie side by side, as the next layer wants them."""
    is_alike = q.shape[-1] == v.shape[-1]
    return torch.empty_like(q) if is_alike else q.new_empty(*q.shape[:-1], v.shape[-1])


# Its second result would be the weights, in place of their logarithmic sums.
DISTRUSTED.add(aten._scaled_dot_product_flash_attention_for_cpu)

_FORWARD = library.define(
    f"attention(Tensor q, Tensor k, Tensor v, {_SETTINGS}) -> Tensor", _like_output
)
_BACKWARD = library.define(
    f"attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor)",
    lambda grad, q, k, v, *_: tuple(map(torch.empty_like, (q, k, v))),
)


def _masks(q: Value, k: Value, mask: Value | None, causal: bool) -> list[Value]:
    """Unlike in `ops`, it is the first query that a causal mask lines up with the first key."""
    earlier = ops.iota(q.graph, k.shape[-2]) <= ops.iota(q.graph, q.shape[-2])[:, None]
    return [*([] if mask is None else [mask]), *([earlier] if causal else [])]


def _trained(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    causal: bool,
    scale: float,
    chance: float,
    key: Value | None,
) -> TrainedAttention:
    key = None if key is None else ops.bitcast(key, dtypes.uint32)
    return TrainedAttention(q, k, v, _masks(q, k, mask, causal), scale, chance, key)


@lowering(_FORWARD)
def _forward(*args: Any) -> Value:
    x = _trained(*args)
    return ops.attention(x.q, x.k, x.v, *x.masks, scale=x.scale) if x.key is None else x.result()


@lowering(_BACKWARD)
def _backward(grad: Value, *args: Any) -> tuple[Value, Value, Value]:
    return _trained(*args).gradients(grad)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(saved: Any, *args: Any) -> Any:
        q, k, v, mask, *saved.settings, key = args
        saved.save_for_backward(q, k, v, mask, key)
        return _FORWARD(*args)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(saved: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, key = saved.saved_tensors
        return *_BACKWARD(grad, *tensors, *saved.settings, key), *[None] * 5


def _is_usual(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    """Whether the operands are valid and in the form that nearly all models use."""
    if not (q.dim() == k.dim() == v.dim() >= 3 and q.dtype == k.dtype == v.dtype in USUAL_FLOATS):
        return False
    if any(x.device != q.device or x.numel() == 0 for x in (q, k, v)):
        return False
    heads = q.shape[-3] % k.shape[-3] == 0 if grouped else q.shape[-3] == k.shape[-3]
    fits = (
        q.shape[:-3] == k.shape[:-3] and k.shape[:-1] == v.shape[:-1] and q.size(-1) == k.size(-1)
    )
    if mask is None:
        return heads and fits
    scores = (*q.shape[:-1], k.shape[-2])
    usable = mask.dtype in (torch.bool, torch.float32, q.dtype) and not mask.requires_grad
    return heads and fits and usable and torch._prims_common.is_expandable_to(mask.shape, scores)


def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Whoever needs more, such as a second derivative, gets PyTorch's by `sdpa_kernel(MATH)`."""
    is_wanted = torch.backends.cuda.flash_sdp_enabled() and context.current().queue is not None
    is_transformed = torch._C._are_functorch_transforms_active() or library.may_have_tangents()
    is_wanted = is_wanted and not is_transformed
    is_valid = 0 <= dropout_p < 1 and not (is_causal and attn_mask is not None)
    if not (is_wanted and is_valid and _is_usual(q, k, v, attn_mask, enable_gqa)):
        settings = (attn_mask, dropout_p, is_causal)
        op = aten.scaled_dot_product_attention.default
        return library.as_pytorch_spells(op, q, k, v, *settings, scale=scale, enable_gqa=enable_gqa)
    seed = torch.empty(2, dtype=torch.int32, device=q.device).random_() if dropout_p else None
    scale = attend.default_scale(int(q.shape[-1])) if scale is None else scale
    is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    call: Any = _Attention.apply if is_recorded else _FORWARD
    return call(q, k, v, attn_mask, is_causal, scale, dropout_p, seed)
