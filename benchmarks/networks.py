"""The models as plain torch modules, with seeded random weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.models import MODELS, Encoder, ResNet


class Bottleneck(nn.Module):
    """ResNet v1.5's block. Each convolution's bias stands for its folded batch norm."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.reduce = nn.Conv2d(inputs, width, 1)
        self.spatial = nn.Conv2d(width, width, 3, stride, padding=1)
        self.expand = nn.Conv2d(width, 4 * width, 1)
        same = inputs == 4 * width and stride == 1
        self.shortcut = nn.Identity() if same else nn.Conv2d(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.expand(self.spatial(self.reduce(x).relu_()).relu_())
        return y.add_(self.shortcut(x)).relu_()


def resnet(sizes: ResNet) -> nn.Module:
    layers = [nn.Conv2d(3, 64, 7, 2, padding=3), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for stage, blocks in enumerate(sizes.blocks):
        width = 64 << stage
        for block in range(blocks):
            layers.append(Bottleneck(channels, width, stride=2 if stage and not block else 1))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


class BertLayer(nn.Module):
    def __init__(self, sizes: Encoder, fused_attention: bool) -> None:
        super().__init__()
        self.sizes = sizes
        self.fused_attention = fused_attention
        width = sizes.width
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.attention_norm = nn.LayerNorm(width, eps=1e-12)
        self.widen = nn.Linear(width, 4 * width)
        self.narrow = nn.Linear(4 * width, width)
        self.output_norm = nn.LayerNorm(width, eps=1e-12)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        x = self.attention_norm(self.output(self.attend(x, bias)) + x)
        y: Tensor = self.output_norm(self.narrow(functional.gelu(self.widen(x))) + x)
        return y

    def attend(self, x: Tensor, bias: Tensor) -> Tensor:
        # Constant shapes keep shape arithmetic, which WebGPU leaves to the CPU, out of the export.
        length, heads, width = self.sizes.length, self.sizes.heads, self.sizes.width
        query, key, value = (
            project(x).view(-1, length, heads, width // heads).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        if self.fused_attention:
            context = functional.scaled_dot_product_attention(query, key, value, bias)
        else:
            scores = query @ key.transpose(2, 3) * (width // heads) ** -0.5 + bias
            context = scores.softmax(dim=-1) @ value
        return context.transpose(1, 2).reshape(-1, length, width)


class Bert(nn.Module):
    """Gives the first token's state. All tokens have one type, folded into their positions."""

    def __init__(self, sizes: Encoder, fused_attention: bool) -> None:
        super().__init__()
        self.words = nn.Parameter(torch.empty(sizes.vocabulary, sizes.width))
        self.positions = nn.Parameter(torch.empty(sizes.length, sizes.width))
        self.norm = nn.LayerNorm(sizes.width, eps=1e-12)
        self.layers = nn.ModuleList(BertLayer(sizes, fused_attention) for _ in range(sizes.layers))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        x: Tensor = self.norm(functional.embedding(input_ids, self.words) + self.positions)
        mask = attention_mask.to(x.dtype)[:, None, None]
        bias = (1 - mask) * torch.finfo(x.dtype).min
        for layer in self.layers:
            x = layer(x, bias)
        return x[:, 0]


# Weights have a deviation of gain / sqrt(fan-in). These gains make the output depend on the input.
# Larger ones magnify rounding, until the WebGPU provider's float16 results miss the tolerance.
GAINS = {
    "reduce": 1.7,
    "spatial": 1.7,
    "expand": 0.25,
    "shortcut": 1.5,
    "query": 1.2,
    "narrow": 0.5,
}


def build(model: str, dtype: str, *, fused_attention: bool) -> nn.Module:
    """Return a model on the CPU, with the same weights in every process."""
    sizes = MODELS[model]
    # On the meta device, to skip the default initialisation.
    with torch.device("meta"):
        network = resnet(sizes) if isinstance(sizes, ResNet) else Bert(sizes, fused_attention)
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: _draw(name, parameter.shape, generator).half().to(getattr(torch, dtype))
        for name, parameter in network.named_parameters()
    }
    network.load_state_dict(weights, assign=True)
    return network.eval().requires_grad_(False)


def _draw(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    values = torch.randn(shape, generator=generator)
    if len(shape) == 1:
        return 1 + values * 0.05 if name.endswith("norm.weight") else values * 0.02
    # Rows that sum to zero cancel the mean of the ReLU before them, as a trained batch norm does.
    # Left in, that mean grows with depth until it drowns the input.
    rows = values.flatten(1)
    rows -= rows.mean(dim=1, keepdim=True)
    layer = name.removesuffix(".weight").rpartition(".")[2]
    return values.mul_(GAINS.get(layer, 1.0) * rows.shape[1] ** -0.5)
