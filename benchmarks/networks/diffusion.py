"""Stable Diffusion 1.5's U-Net, and the decoder of its autoencoder."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

GROUPS = 32


def sinusoids(timestep: Tensor, width: int) -> Tensor:
    steps = torch.arange(width // 2, device=timestep.device, dtype=torch.float32) / (width // 2)
    angles = timestep.float() * torch.exp(-math.log(10_000) * steps)
    return torch.cat([angles.cos(), angles.sin()], dim=-1).to(timestep.dtype)


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.reshape(x.shape[0], x.shape[1], heads, -1).transpose(1, 2)


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, context: int, bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.output = nn.Linear(width, width, bias), nn.Linear(width, width)
        self.key, self.value = (nn.Linear(context, width, bias) for _ in range(2))

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        parts = self.query(x), self.key(context), self.value(context)
        return self.output(attend(*(split_heads(part, self.heads) for part in parts)))


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1)


def _normed(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(GROUPS, inputs), nn.SiLU(), _convolution(inputs, outputs))


def _doubling(width: int) -> nn.Module:
    return nn.Sequential(nn.Upsample(scale_factor=2), _convolution(width, width))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, time: int = 0) -> None:
        super().__init__()
        self.first, self.second = _normed(inputs, outputs), _normed(outputs, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)
        if time:
            self.time = nn.Linear(time, outputs)

    def forward(self, x: Tensor, time: Tensor | None = None) -> Tensor:
        y = self.first(x)
        if time is not None:
            y = y + self.time(functional.silu(time))[:, :, None, None]
        return self.shortcut(x) + self.second(y)


class PixelAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.GroupNorm(GROUPS, width), Attention(width, 1, width, True)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(x).flatten(2).transpose(1, 2)
        return x + self.attention(y, y).transpose(1, 2).reshape(x.shape)


class VaeDecoder(nn.Sequential):
    def __init__(self, widths: tuple[int, ...] = (512, 512, 256, 128)) -> None:
        width = widths[0]
        layers = [nn.Conv2d(4, 4, 1), _convolution(4, width), Residual(width, width)]
        layers += [PixelAttention(width), Residual(width, width)]
        for level, outputs in enumerate(widths):
            layers += [_doubling(width)] if level else []
            layers += [Residual(inputs, outputs) for inputs in (width, outputs, outputs)]
            width = outputs
        super().__init__(*layers, _normed(width, 3))


class Transformer(nn.Module):
    """Attends to the pixels, and then to the text."""

    def __init__(self, width: int, text: int, heads: int = 8) -> None:
        super().__init__()
        self.enter = nn.Sequential(nn.GroupNorm(GROUPS, width), nn.Conv2d(width, width, 1))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.pixels, self.text = (Attention(width, heads, x, False) for x in (width, text))
        self.widen, self.narrow = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)
        self.leave = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        y = self.enter(x).flatten(2).transpose(1, 2)
        normed = self.norms[0](y)
        y = y + self.pixels(normed, normed)
        y = y + self.text(self.norms[1](y), text)
        values, gates = self.widen(self.norms[2](y)).chunk(2, dim=-1)
        y = y + self.narrow(values * functional.gelu(gates))
        return x + self.leave(y.transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, time: int, text: int) -> None:
        super().__init__()
        self.residual = Residual(inputs, outputs, time)
        self.transformer = Transformer(outputs, text) if text else None

    def forward(self, x: Tensor, time: Tensor, text: Tensor) -> Tensor:
        x = self.residual(x, time)
        return x if self.transformer is None else self.transformer(x, text)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (320, 640, 1280, 1280), text: int = 768) -> None:
        super().__init__()
        self.width = width = widths[0]
        time, lowest = 4 * width, len(widths) - 1
        self.time = nn.Sequential(nn.Linear(width, time), nn.SiLU(), nn.Linear(time, time))
        self.enter, self.leave = _convolution(4, width), _normed(width, 4)
        self.down, self.up, skips = nn.ModuleList(), nn.ModuleList(), [width]
        levels = [(level, x, text if level < lowest else 0) for level, x in enumerate(widths)]
        for level, outputs, context in levels:
            layers = [Block(inputs, outputs, time, context) for inputs in (width, outputs)]
            layers += [_convolution(outputs, outputs, 2)] if level < lowest else []
            self.down.extend(layers)
            skips += [width := outputs] * len(layers)
        self.middle = nn.ModuleList(Block(width, width, time, context) for context in (text, 0))
        for level, outputs, context in reversed(levels):
            self.up.extend(
                Block(inputs + skips.pop(), outputs, time, context)
                for inputs in (width, outputs, outputs)
            )
            self.up.extend([_doubling(outputs)] if level else [])
            width = outputs

    def forward(self, latents: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
        time = self.time(sinusoids(timestep, self.width))
        x = self.enter(latents)
        skips = [x]
        for layer in self.down:
            x = layer(x, time, text) if isinstance(layer, Block) else layer(x)
            skips.append(x)
        for layer in self.middle:
            x = layer(x, time, text)
        for layer in self.up:
            if isinstance(layer, Block):
                x = layer(torch.cat([x, skips.pop()], dim=1), time, text)
            else:
                x = layer(x)
        return self.leave(x)
