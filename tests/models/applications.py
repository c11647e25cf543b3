"""Tiny forms of the networks that desktop applications ship: upscaling, matting, detection and
diffusion."""

import math

import torch
from torch import nn
from torch.nn import functional

from tests.models.convnets import Dense, Residual, conv


class DampedResidual(nn.Sequential):
    def forward(self, x):
        return x + 0.2 * super().forward(x)


def rrdb(width=12, growth=6):
    def layer(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.LeakyReLU(0.2))

    def dense_block():
        layers = [Dense(layer(width + i * growth, growth)) for i in range(4)]
        return DampedResidual(*layers, nn.Conv2d(width + 4 * growth, width, 3, padding=1))

    trunk = DampedResidual(dense_block(), dense_block(), dense_block())
    return nn.Sequential(
        nn.PixelUnshuffle(2),
        nn.Conv2d(12, width, 3, padding=1),
        Residual(trunk, nn.Conv2d(width, width, 3, padding=1)),
        nn.Upsample(scale_factor=2),
        layer(width, width),
        nn.Upsample(scale_factor=2),
        layer(width, width),
        nn.Conv2d(width, 3, 3, padding=1),
    )


def _halve(x):
    return functional.max_pool2d(x, 2, ceil_mode=True)


def _resized(x, like):
    return functional.interpolate(x, size=like.shape[2:], mode="bilinear")


class ResidualU(nn.Module):
    """A U-Net that serves as one block of a larger U-Net."""

    def __init__(self, inputs, middle, outputs):
        super().__init__()
        self.enter = conv(inputs, outputs, 3, nn.ReLU)
        self.fine = conv(outputs, middle, 3, nn.ReLU)
        self.coarse = conv(middle, middle, 3, nn.ReLU)
        self.dilated = conv(middle, middle, 3, nn.ReLU, dilation=2)
        self.coarse_up = conv(2 * middle, middle, 3, nn.ReLU)
        self.fine_up = conv(2 * middle, outputs, 3, nn.ReLU)

    def forward(self, x):
        x = self.enter(x)
        fine = self.fine(x)
        coarse = self.coarse(_halve(fine))
        y = self.coarse_up(torch.cat([self.dilated(coarse), coarse], 1))
        return x + self.fine_up(torch.cat([_resized(y, fine), fine], 1))


class U2Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine, self.coarse = ResidualU(3, 6, 12), ResidualU(12, 6, 12)
        self.decoder = ResidualU(24, 6, 12)
        self.sides = nn.ModuleList(nn.Conv2d(12, 1, 3, padding=1) for _ in range(2))
        self.fuse = nn.Conv2d(2, 1, 1)

    def forward(self, x):
        fine = self.fine(x)
        coarse = self.coarse(_halve(fine))
        decoded = self.decoder(torch.cat([_resized(coarse, fine), fine], 1))
        sides = [self.sides[0](decoded), _resized(self.sides[1](coarse), x)]
        logits = self.fuse(torch.cat(sides, 1))
        return logits, logits.sigmoid()


class CrossStage(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        half = outputs // 2
        self.enter = conv(inputs, outputs, 1, nn.SiLU)
        self.bottleneck = Residual(conv(half, half, 3, nn.SiLU), conv(half, half, 3, nn.SiLU))
        self.leave = conv(3 * half, outputs, 1, nn.SiLU)

    def forward(self, x):
        a, b = self.enter(x).chunk(2, 1)
        return self.leave(torch.cat([a, b, self.bottleneck(b)], 1))


class PoolingPyramid(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.enter = conv(channels, channels // 2, 1, nn.SiLU)
        self.leave = conv(2 * channels, channels, 1, nn.SiLU)

    def forward(self, x):
        levels = [self.enter(x)]
        for _ in range(3):
            levels.append(functional.max_pool2d(levels[-1], 5, 1, 2))
        return self.leave(torch.cat(levels, 1))


class Yolo(nn.Module):
    """Anchor-free, with each side of a box as a distribution over distances."""

    BINS, CLASSES = 8, 5

    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(conv(3, 16, 3, nn.SiLU, stride=2), CrossStage(16, 16))
        self.coarse = nn.Sequential(conv(16, 32, 3, nn.SiLU, stride=2), PoolingPyramid(32))
        self.neck = CrossStage(48, 16)
        self.heads = nn.ModuleList(nn.Conv2d(n, 4 * self.BINS + self.CLASSES, 1) for n in (16, 32))

    def forward(self, x):
        fine = self.fine(x)
        coarse = self.coarse(fine)
        fine = self.neck(torch.cat([functional.interpolate(coarse, scale_factor=2), fine], 1))
        boxes, logits = [], []
        for head, level, stride in zip(self.heads, (fine, coarse), (2, 4), strict=True):
            batch, _, height, width = level.shape
            sides, classes = head(level).flatten(2).split([4 * self.BINS, self.CLASSES], 1)
            weights = sides.reshape(batch, 4, self.BINS, -1).softmax(2)
            before, after = (weights * torch.arange(self.BINS)[:, None]).sum(2).chunk(2, 1)
            grid = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
            centres = torch.stack(grid[::-1]).flatten(1) + 0.5
            boxes.append(torch.cat([centres - before, centres + after], 1) * stride)
            logits.append(classes)
        logits = torch.cat(logits, 2)
        return logits, logits.sigmoid(), torch.cat(boxes, 2)


class TimedResidual(nn.Module):
    def __init__(self, inputs, outputs, time):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(4, n), nn.SiLU(), nn.Conv2d(n, outputs, 3, padding=1))
            for n in (inputs, outputs)
        )
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(time, outputs))
        self.skip = nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, time):
        return self.skip(x) + self.second(self.first(x) + self.time(time)[..., None, None])


class Attention(nn.Module):
    HEADS = 2

    def __init__(self, width, source):
        super().__init__()
        self.query, self.out = nn.Linear(width, width, bias=False), nn.Linear(width, width)
        self.key, self.value = (nn.Linear(source, width, bias=False) for _ in range(2))

    def forward(self, x, source):
        q, k, v = (
            each.reshape(x.shape[0], each.shape[1], self.HEADS, -1).transpose(1, 2)
            for each in (self.query(x), self.key(source), self.value(source))
        )
        return self.out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class SpatialTransformer(nn.Module):
    def __init__(self, width, context):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.own, self.cross = Attention(width, width), Attention(width, context)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, image, context):
        x = image.flatten(2).transpose(1, 2)
        normal = self.norms[0](x)
        x = x + self.own(normal, normal)
        x = x + self.cross(self.norms[1](x), context)
        value, gate = self.widen(self.norms[2](x)).chunk(2, -1)
        x = x + self.narrow(value * functional.gelu(gate))
        return x.transpose(1, 2).reshape(image.shape)


class DiffusionUNet(nn.Module):
    CONTEXT = 20

    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(16, 24), nn.SiLU(), nn.Linear(24, 24))
        self.enter = nn.Conv2d(4, 16, 3, padding=1)
        self.fine, self.down = TimedResidual(16, 16, 24), nn.Conv2d(16, 16, 3, 2, 1)
        self.coarse, self.attend = TimedResidual(16, 32, 24), SpatialTransformer(32, self.CONTEXT)
        self.up = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(32, 32, 3, padding=1))
        self.merge = TimedResidual(48, 16, 24)
        self.leave = nn.Sequential(nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 4, 3, padding=1))

    def forward(self, latents, timestep, context):
        angles = timestep[:, None] * torch.exp(-math.log(10_000) * torch.arange(8) / 8)
        time = self.time(torch.cat([angles.cos(), angles.sin()], 1))
        fine = self.fine(self.enter(latents), time)
        coarse = self.attend(self.coarse(self.down(fine), time), context)
        return self.leave(self.merge(torch.cat([self.up(coarse), fine], 1), time))
