"""The networks whose training step is timed. Each takes a batch and gives its loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.networks.convolutional import Bottleneck, resnet


def _normed(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class ResNet(nn.Module):
    """ResNet-50 v1.5 by default, with its batch norms, channels-last."""

    def __init__(self, blocks: tuple[int, ...] = (3, 4, 6, 3), width: int = 64) -> None:
        super().__init__()
        self.layers = resnet(_normed, blocks, width).to(memory_format=torch.channels_last)
        # With branches at full strength, rounding grows so fast that no gradient can be checked.
        for block in self.layers:
            if isinstance(block, Bottleneck):
                nn.init.constant_(block.expand[1].weight, 0.1)

    @staticmethod
    def batch(count: int, side: int) -> tuple[Tensor, Tensor]:
        pictures = torch.randn(count, 3, side, side).to(memory_format=torch.channels_last)
        return pictures, torch.randint(1000, (count,))

    def forward(self, pictures: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.layers(pictures), labels)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        expand, contract = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.feed = nn.Sequential(nn.LayerNorm(width), expand, nn.GELU("tanh"), contract)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(x).split(x.shape[2], 2)
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class GPT2(nn.Module):
    """GPT-2 small by default, with tied embeddings, its own odd vocabulary, and no dropout."""

    def __init__(self, layers: int = 12, heads: int = 12, words: int = 50257) -> None:
        super().__init__()
        width = 64 * heads
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(1024, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for weights in (x for x in self.parameters() if x.dim() == 2):
            nn.init.normal_(weights, std=0.02)

    def batch(self, count: int, length: int) -> tuple[Tensor, Tensor]:
        text = torch.randint(self.words.num_embeddings, (count, length + 1))
        return text[:, :-1].contiguous(), text[:, 1:].contiguous()

    def forward(self, tokens: Tensor, following: Tensor) -> Tensor:
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        logits = functional.linear(self.norm(self.blocks(x)), self.words.weight)
        return functional.cross_entropy(logits.flatten(0, 1), following.flatten())
