"""A Llama-style language model, with a cache that grows and with one of a fixed size."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.models import Decoder

# Takes a layer's number and its new queries, keys and values, as (batch, heads, length, depth).
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class RmsNorm(nn.RMSNorm):
    def __init__(self, width: int, fused: bool) -> None:
        super().__init__(width, eps=1e-5)
        self.fused = fused

    def forward(self, x: Tensor) -> Tensor:
        if self.fused:
            return super().forward(x)
        wide = x.float()
        scale = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * (wide * scale).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, sizes: Decoder, fused: bool) -> None:
        super().__init__()
        width, narrow = sizes.width, sizes.key_heads * sizes.depth
        self.attention_norm, self.output_norm = RmsNorm(width, fused), RmsNorm(width, fused)
        self.query, self.output = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, narrow, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, sizes.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(sizes.hidden, width, bias=False)


class Llama(nn.Module):
    """Takes and gives its keys and values, in the spelling that transformers' exports have."""

    def __init__(self, sizes: Decoder, fused: bool) -> None:
        super().__init__()
        self.sizes = sizes
        self.layers = nn.ModuleList(Layer(sizes, fused) for _ in range(sizes.layers))
        self.norm = RmsNorm(sizes.width, fused)
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)
        self.words = self.head.weight
        steps = torch.arange(0, sizes.depth, 2, device="cpu") / sizes.depth
        self.frequencies = nn.Buffer(sizes.rotary_base**-steps, persistent=False)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, *past: Tensor
    ) -> tuple[Tensor, ...]:
        sizes, present = self.sizes, []
        places = torch.arange(attention_mask.shape[1], device=attention_mask.device)
        causal = places <= places[past[0].shape[2] :, None]
        bias = _bias(causal & attention_mask.bool()[:, None, None], past[0].dtype)

        def repeated(x: Tensor) -> Tensor:
            batch, _, total, _ = x.shape
            copies = x[:, :, None].expand(batch, sizes.key_heads, sizes.group, total, sizes.depth)
            return copies.reshape(batch, sizes.heads, total, sizes.depth)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys = torch.cat([past[2 * layer], key], dim=2)
            values = torch.cat([past[2 * layer + 1], value], dim=2)
            present.extend([keys, values])
            scores = query @ repeated(keys).transpose(2, 3) * sizes.depth**-0.5 + bias
            return scores.softmax(-1, dtype=torch.float32).to(query.dtype) @ repeated(values)

        return self.logits(input_ids, position_ids, attend), *present

    def logits(self, input_ids: Tensor, position_ids: Tensor, attend: Attend) -> Tensor:
        x = functional.embedding(input_ids, self.words)
        (batch, length), depth = input_ids.shape, self.sizes.depth
        angles = position_ids[:, None, :, None].float() * self.frequencies
        angles = torch.cat([angles, angles], dim=-1)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)

        def rotated(x: Tensor) -> Tensor:
            return x * cos + torch.cat([-x[..., depth // 2 :], x[..., : depth // 2]], dim=-1) * sin

        for number, layer in enumerate(self.layers):
            y = layer.attention_norm(x)
            query, key, value = (
                project(y).view(batch, length, -1, depth).transpose(1, 2)
                for project in (layer.query, layer.key, layer.value)
            )
            context = attend(number, rotated(query), rotated(key), value)
            x = x + layer.output(context.transpose(1, 2).reshape(batch, length, -1))
            y = layer.output_norm(x)
            x = x + layer.down(functional.silu(layer.gate(y)) * layer.up(y))
        logits: Tensor = self.head(self.norm(x))
        return logits


class StaticLlama(nn.Module):
    """Decodes one token of one sequence. No shape or address changes, so it can be captured."""

    def __init__(self, llama: Llama) -> None:
        super().__init__()
        self.llama, sizes = llama, llama.sizes
        capacity = sizes.past + sizes.tokens
        self.places = nn.Buffer(torch.arange(capacity, device=llama.words.device))
        shape = (1, sizes.key_heads, capacity, sizes.depth)
        for number in range(2 * sizes.layers):
            self.register_buffer(f"cache{number}", llama.words.new_zeros(shape))

    def cache(self, number: int) -> Tensor:
        """Return the keys or the values of a layer, numbered as `Llama` takes them."""
        cache: Tensor = getattr(self, f"cache{number}")
        return cache

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        sizes = self.llama.sizes
        visible = (self.places <= position_ids)[None, None].expand(1, 1, sizes.group, -1)
        bias = _bias(visible, self.llama.words.dtype)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys = self.cache(2 * layer).index_copy_(2, position_ids[0], key)
            values = self.cache(2 * layer + 1).index_copy_(2, position_ids[0], value)
            # The heads that share keys become rows, so that the cache is not repeated for them.
            rows = query.reshape(1, sizes.key_heads, sizes.group, sizes.depth)
            context = functional.scaled_dot_product_attention(rows, keys, values, bias)
            return context.reshape(1, sizes.heads, 1, sizes.depth)

        return self.llama.logits(input_ids, position_ids, attend)


def _bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return (~visible).to(dtype) * torch.finfo(dtype).min
