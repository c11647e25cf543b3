"""BERT and Whisper's encoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.models import Encoder, Speech


class Layer(nn.Module):
    """The parts of a layer. BERT normalises after each half, and Whisper before."""

    def __init__(self, width: int, heads: int, epsilon: float, fused_attention: bool) -> None:
        super().__init__()
        self.heads, self.depth, self.fused_attention = heads, width // heads, fused_attention
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.attention_norm = nn.LayerNorm(width, epsilon)
        self.widen = nn.Linear(width, 4 * width)
        self.narrow = nn.Linear(4 * width, width)
        self.output_norm = nn.LayerNorm(width, epsilon)

    def attend(self, x: Tensor, length: int, bias: Tensor | None = None) -> Tensor:
        # A constant length keeps shape arithmetic, which WebGPU leaves to the CPU, out of exports.
        query, key, value = (
            project(x).view(-1, length, self.heads, self.depth).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        if self.fused_attention:
            context = functional.scaled_dot_product_attention(query, key, value, bias)
        else:
            scores = query @ key.transpose(2, 3) * self.depth**-0.5
            context = (scores if bias is None else scores + bias).softmax(dim=-1) @ value
        y: Tensor = self.output(
            context.transpose(1, 2).reshape(-1, length, self.heads * self.depth)
        )
        return y

    def feed_forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.narrow(functional.gelu(self.widen(x)))
        return y


class Bert(nn.Module):
    """Gives the mean of all tokens. All tokens have one type, folded into their positions."""

    def __init__(self, sizes: Encoder, fused_attention: bool) -> None:
        super().__init__()
        self.sizes = sizes
        self.words = nn.Parameter(torch.empty(sizes.vocabulary, sizes.width))
        self.positions = nn.Parameter(torch.empty(sizes.length, sizes.width))
        self.norm = nn.LayerNorm(sizes.width, eps=1e-12)
        self.layers = nn.ModuleList(
            Layer(sizes.width, sizes.heads, 1e-12, fused_attention) for _ in range(sizes.layers)
        )

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        length, positions = self.sizes.length, self.positions
        if self.sizes.shortest is not None:
            length = input_ids.shape[1]
            positions = positions[:length]
        x: Tensor = self.norm(functional.embedding(input_ids, self.words) + positions)
        mask = attention_mask.to(x.dtype)[:, None, None]
        bias = (1 - mask) * torch.finfo(x.dtype).min
        for layer in self.layers:
            x = layer.attention_norm(layer.attend(x, length, bias) + x)
            x = layer.output_norm(layer.feed_forward(x) + x)
        return x.mean(dim=1)


class Whisper(nn.Module):
    def __init__(self, sizes: Speech, fused_attention: bool) -> None:
        super().__init__()
        self.length = sizes.frames // 2
        self.convolutions = nn.Sequential(
            nn.Conv1d(sizes.bands, sizes.width, 3, padding=1),
            nn.GELU(),
            nn.Conv1d(sizes.width, sizes.width, 3, stride=2, padding=1),
            nn.GELU(),
        )
        self.positions = nn.Parameter(torch.empty(self.length, sizes.width))
        self.layers = nn.ModuleList(
            Layer(sizes.width, sizes.heads, 1e-5, fused_attention) for _ in range(sizes.layers)
        )
        self.norm = nn.LayerNorm(sizes.width)

    def forward(self, features: Tensor) -> Tensor:
        x = self.convolutions(features).transpose(1, 2).contiguous() + self.positions
        for layer in self.layers:
            x = x + layer.attend(layer.attention_norm(x), self.length)
            x = x + layer.feed_forward(layer.output_norm(x))
        y: Tensor = self.norm(x)
        return y
