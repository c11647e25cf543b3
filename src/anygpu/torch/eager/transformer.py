"""The fast paths that PyTorch's transformer layers take in `eval()`, in ordinary operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from anygpu.torch.lowerings.registry import aten, composite

_KEY_PADDING = 1  # among the types of mask; the others are for all heads, or for each


class _Padded(Tensor):
    """Stands for the nested tensor that an encoder makes of a batch, and keeps its padding.

    For a subclass the layers take their usual path, on which attention is told what to hide.
    """

    padding: Tensor

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        padding = next(x.padding for x in tree_leaves((args, kwargs)) if isinstance(x, cls))
        with torch._C.DisableTorchFunctionSubclass():
            if func is Tensor.to_padded_tensor:
                return args[0].masked_fill(padding.unsqueeze(-1), args[1])
            if func is functional.multi_head_attention_forward:
                kwargs = kwargs | {"key_padding_mask": padding}
            result = func(*args, **kwargs)
            return _padded(result, padding) if type(result) is Tensor else result


def _padded(x: Tensor, padding: Tensor) -> Tensor:
    result = x.as_subclass(_Padded)
    result.padding = padding
    return result


def _beyond(is_real: Tensor) -> Tensor:
    return torch.arange(is_real.shape[1], device=is_real.device) >= is_real.sum(1, keepdim=True)


def nested_from_mask(x: Tensor, is_real: Tensor, mask_check: bool = True) -> Tensor:
    return _padded(x.clone(), _beyond(is_real))


@composite(aten._nested_tensor_from_mask_left_aligned)
def _is_left_aligned(x: Tensor, is_real: Tensor) -> bool:
    return torch.equal(_beyond(is_real), ~is_real)


@composite(aten._native_multi_head_attention.default)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> Any:
    """Any element of the mask that is not zero hides a key."""
    parts = zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*x).unflatten(2, (heads, -1)).transpose(1, 2) for x in parts)
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _KEY_PADDING else mask) == 0
    weights = None
    if need_weights:
        scores = q @ k.mT * (width // heads) ** -0.5
        weights = (scores if mask is None else scores.where(mask, -torch.inf)).softmax(-1)
        y, weights = weights @ v, weights.mean(1) if average else weights
    else:
        y = functional.scaled_dot_product_attention(q, k, v, mask)
    return functional.linear(y.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@composite(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(x: Tensor, width: int, heads: int, *given: Any) -> Tensor:
    projections, (is_gelu, is_norm_first, epsilon), norms = given[:4], given[4:7], given[7:11]
    mask, mask_type = (*given[15:], None, None)[:2]

    def attend(x: Tensor) -> Any:
        settings: Any = (*projections, mask, False, False, mask_type)
        return _attention(x, x, x, width, heads, *settings)[0]

    def feed(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *given[11:13])
        return functional.linear(
            functional.gelu(hidden) if is_gelu else hidden.relu(), *given[13:15]
        )

    for block, (scale, bias) in ((attend, norms[:2]), (feed, norms[2:])):
        if is_norm_first:
            x = x + block(functional.layer_norm(x, [width], scale, bias, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, bias, epsilon)
    return x
