"""DiT-XL/2, and one block of each of FLUX.1's two kinds."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.networks.decoder import RmsNorm
from benchmarks.networks.diffusion import Attention, attend, sinusoids, split_heads

FREQUENCIES = 256

Rotation = tuple[Tensor, Tensor]  # cosines and sines


class Timestep(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.Linear(FREQUENCIES, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(sinusoids(input, FREQUENCIES))[:, None]


class AdaptiveNorm(nn.Module):
    """Gives a layer norm that the timestep scales and shifts, and then any gates."""

    def __init__(self, width: int, gates: int = 1) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, 1e-6, elementwise_affine=False)
        self.width, self.modulation = width, nn.Linear(width, (2 + gates) * width)

    def forward(self, x: Tensor, time: Tensor) -> tuple[Tensor, ...]:
        shift, scale, *gates = self.modulation(functional.silu(time)).split(self.width, dim=-1)
        return self.norm(x) * (1 + scale) + shift, *gates


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = AdaptiveNorm(width)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        y, gate = self.norm(x, time)
        return x + gate * self.narrow(functional.gelu(self.widen(y), approximate="tanh"))


class DiTBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm, self.attention = AdaptiveNorm(width), Attention(width, heads, width, True)
        self.feed_forward = FeedForward(width)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        y, gate = self.norm(x, time)
        return self.feed_forward(x + gate * self.attention(y, y), time)


class DiT(nn.Module):
    def __init__(self, layers: int, width: int = 1152, heads: int = 16, side: int = 32) -> None:
        super().__init__()
        self.side, self.patches, self.time = side, nn.Conv2d(4, width, 2, 2), Timestep(width)
        self.positions = nn.Parameter(torch.empty(side * side, width))
        self.blocks = nn.ModuleList(DiTBlock(width, heads) for _ in range(layers))
        self.norm, self.head = AdaptiveNorm(width, gates=0), nn.Linear(width, 2 * 2 * 8)

    def forward(self, latents: Tensor, timestep: Tensor) -> Tensor:
        x = self.patches(latents).flatten(2).transpose(1, 2) + self.positions
        time = self.time(timestep)
        for block in self.blocks:
            x = block(x, time)
        patches = self.head(self.norm(x, time)[0]).reshape(-1, self.side, self.side, 2, 2, 8)
        return patches.permute(0, 5, 1, 3, 2, 4).reshape(-1, 8, 2 * self.side, 2 * self.side)


class Projections(nn.Module):
    def __init__(self, width: int, heads: int, fused: bool) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.query_norm, self.key_norm = (RmsNorm(width // heads, fused) for _ in range(2))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = (
            split_heads(project(x), self.heads) for project in (self.query, self.key, self.value)
        )
        return self.query_norm(query), self.key_norm(key), value


def _rotated(x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    turned = torch.stack([-imaginary, real], dim=-1).flatten(3)
    return (x.float() * cos + turned.float() * sin).to(x.dtype)


def _attend(query: Tensor, key: Tensor, value: Tensor, rotation: Rotation) -> Tensor:
    return attend(_rotated(query, rotation), _rotated(key, rotation), value)


class Stream(nn.Module):
    """The text's or the image's half of a double block."""

    def __init__(self, width: int, heads: int, fused: bool) -> None:
        super().__init__()
        self.norm, self.projections = AdaptiveNorm(width), Projections(width, heads, fused)
        self.output, self.feed_forward = nn.Linear(width, width), FeedForward(width)


class DoubleBlock(nn.Module):
    def __init__(self, width: int, heads: int, fused: bool) -> None:
        super().__init__()
        self.streams = nn.ModuleList(Stream(width, heads, fused) for _ in range(2))

    def forward(self, inputs: list[Tensor], time: Tensor, rotation: Rotation) -> list[Tensor]:
        projected, gates = [], []
        for stream, x in zip(self.streams, inputs, strict=True):
            y, gate = stream.norm(x, time)
            projected.append(stream.projections(y))
            gates.append(gate)
        query, key, value = (torch.cat(pair, dim=2) for pair in zip(*projected, strict=True))
        context, length = _attend(query, key, value, rotation), inputs[0].shape[1]
        parts = context[:, :length], context[:, length:]
        return [
            stream.feed_forward(x + gate * stream.output(part), time)
            for stream, x, gate, part in zip(self.streams, inputs, gates, parts, strict=True)
        ]


class SingleBlock(nn.Module):
    def __init__(self, width: int, heads: int, fused: bool) -> None:
        super().__init__()
        self.norm, self.projections = AdaptiveNorm(width), Projections(width, heads, fused)
        self.widen, self.output = nn.Linear(width, 4 * width), nn.Linear(5 * width, width)

    def forward(self, x: Tensor, time: Tensor, rotation: Rotation) -> Tensor:
        y, gate = self.norm(x, time)
        query, key, value = self.projections(y)
        hidden = functional.gelu(self.widen(y), approximate="tanh")
        context = _attend(query, key, value, rotation)
        return x + gate * self.output(torch.cat([context, hidden], dim=2))


class Flux(nn.Module):
    def __init__(
        self, fused: bool, heads: int = 24, axes: tuple[int, ...] = (16, 56, 56), text: int = 4096
    ) -> None:
        super().__init__()
        self.axes, width = axes, heads * sum(axes)
        self.image, self.text = nn.Linear(64, width), nn.Linear(text, width)
        self.time = Timestep(width)
        self.double_block = DoubleBlock(width, heads, fused)
        self.single_block = SingleBlock(width, heads, fused)
        self.norm, self.head = AdaptiveNorm(width, gates=0), nn.Linear(width, 64)

    def forward(self, image: Tensor, text: Tensor, timestep: Tensor, positions: Tensor) -> Tensor:
        time, rotation = self.time(timestep), self.rotation(positions)
        streams = self.double_block([self.text(text), self.image(image)], time, rotation)
        x = self.single_block(torch.cat(streams, dim=1), time, rotation)
        return self.head(self.norm(x[:, text.shape[1] :], time)[0])

    def rotation(self, positions: Tensor) -> Rotation:
        """The angles are in float64, as diffusers has them."""
        parts = []
        for axis, depth in enumerate(self.axes):
            steps = torch.arange(0, depth, 2, dtype=torch.float64, device=positions.device) / depth
            parts.append(positions[:, None, :, axis, None].double() / 10_000**steps)
        angles = torch.cat(parts, dim=-1)
        angles = torch.stack([angles, angles], dim=-1).flatten(3)
        return angles.cos().float(), angles.sin().float()
