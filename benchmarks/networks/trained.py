"""The networks whose training step is timed. Each takes a batch and gives its loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def _normed(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.reduce, self.spatial = _normed(inputs, width, 1), _normed(width, width, 3, stride)
        self.expand = _normed(width, 4 * width, 1)
        same = inputs == 4 * width and stride == 1
        self.shortcut = nn.Identity() if same else _normed(inputs, 4 * width, 1, stride)
        # With branches at full strength, rounding grows so fast that no gradient can be checked.
        nn.init.constant_(self.expand[1].weight, 0.1)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.expand(self.spatial(self.reduce(x).relu_()).relu_())
        return y.add_(self.shortcut(x)).relu_()


class ResNet(nn.Module):
    """ResNet-50 v1.5 by default, with its batch norms, channels-last."""

    def __init__(self, blocks: tuple[int, ...] = (3, 4, 6, 3), width: int = 64) -> None:
        super().__init__()
        layers = [_normed(3, channels := width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
        for stage, count in enumerate(blocks):
            for block in range(count):
                layers.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
                channels = 4 * width << stage
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)
        self.layers = nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)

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
