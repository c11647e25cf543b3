"""The fused layers that `torch_directml` adds for its language models, in ordinary operators."""

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, rms_norm, scaled_dot_product_attention, silu


def apply_rotary_position_emb(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    min_input_pos: int,
    sequence_length: int,
    embed_dim: int,
) -> tuple[Tensor, Tensor]:
    """Rotates the first `embed_dim` of each head. The tables have a row for every position."""
    cos, sin = (x.narrow(-2, min_input_pos, sequence_length) for x in (cos, sin))

    def rotated(x: Tensor) -> Tensor:
        turning, rest = x[..., :embed_dim], x[..., embed_dim:]
        first, second = turning.chunk(2, -1)
        turned = turning * cos + torch.cat([-second, first], -1) * sin
        return torch.cat([turned.to(x.dtype), rest], -1)

    return rotated(query), rotated(key)


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_heads: int,
    past_key: Tensor | None,
    past_value: Tensor | None,
    mask_opt: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Also gives the keys and the values so far. The mask is 0 where a query may not attend."""
    heads = (num_heads, embed_dim // num_heads)
    q, k, v = (x.unflatten(-1, heads).transpose(1, 2) for x in (query, key, value))
    if past_key is not None and past_value is not None:
        k, v = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
    mask = None if mask_opt is None else mask_opt.to(q.device) != 0
    return scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2), k, v


def rmsnorm(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(input, list(weight.shape), weight, eps)


def mlp_phi2(
    input: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
) -> Tensor:
    return linear(gelu(linear(input, weight1, bias1), approximate="tanh"), weight2, bias2)


def mlp_phi3(
    input: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
) -> Tensor:
    gate, up = linear(input, weight1, bias1).chunk(2, -1)
    return linear(silu(gate) * up, weight2, bias2)


def mlp_llama(
    input: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    weight3: Tensor,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    bias3: Tensor | None = None,
) -> Tensor:
    """The weights are the gate's, those that it gates, and those that lead back."""
    return linear(
        silu(linear(input, weight1, bias1)) * linear(input, weight2, bias2), weight3, bias3
    )
