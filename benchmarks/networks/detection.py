"""A detector of YOLOv8s's shape, up to its decoded boxes and scores."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

BINS, CLASSES = 16, 80


def _unit(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2), nn.SiLU(inplace=True))


class CrossStage(nn.Module):
    """Half of the channels go through bottlenecks, and every result is concatenated."""

    def __init__(self, inputs: int, outputs: int, count: int = 1, residual: bool = False) -> None:
        super().__init__()
        self.width, self.residual = (width := outputs // 2), residual
        self.enter, self.leave = _unit(inputs, outputs, 1), _unit((2 + count) * width, outputs, 1)
        self.bottlenecks = nn.ModuleList(
            nn.Sequential(_unit(width, width), _unit(width, width)) for _ in range(count)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).split(self.width, dim=1))
        for bottleneck in self.bottlenecks:
            y = bottleneck(parts[-1])
            parts.append(parts[-1] + y if self.residual else y)
        return self.leave(torch.cat(parts, dim=1))


class PyramidPooling(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter, self.leave = _unit(width, width // 2, 1), _unit(2 * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.enter(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.leave(torch.cat(parts, dim=1))


def _branch(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(_unit(inputs, width), _unit(width, width), nn.Conv2d(width, outputs, 1))


class Head(nn.Module):
    """A box is its distances from its cell, in cells, so that it weighs no more than the scores."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.boxes = _branch(inputs, 4 * BINS, 4 * BINS)
        self.scores = _branch(inputs, width, CLASSES)
        self.expectation = nn.Conv2d(BINS, 1, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        bins = self.boxes(x).reshape(x.shape[0], 4, BINS, -1).transpose(1, 2).softmax(dim=1)
        before, after = self.expectation(bins).flatten(1, 2).split(2, dim=1)
        scores = self.scores(x).flatten(2).sigmoid()
        return torch.cat([(after - before) / 2, after + before, scores], dim=1)


class Yolo(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        widths = [width << level for level in range(5)]
        self.stem = _unit(3, width, stride=2)
        self.stages = nn.ModuleList(
            nn.Sequential(_unit(inputs, outputs, stride=2), CrossStage(outputs, outputs, n, True))
            for (inputs, outputs), n in zip(pairwise(widths), (1, 2, 2, 1), strict=True)
        )
        self.pooling = PyramidPooling(widths[-1])
        pairs = list(pairwise(widths[2:]))
        self.top_down = nn.ModuleList(CrossStage(fine + coarse, fine) for fine, coarse in pairs)
        self.halve = nn.ModuleList(_unit(fine, fine, stride=2) for fine, _ in pairs)
        self.bottom_up = nn.ModuleList(CrossStage(fine + coarse, coarse) for fine, coarse in pairs)
        self.heads = nn.ModuleList(Head(inputs, widths[2]) for inputs in widths[2:])

    def forward(self, image: Tensor) -> Tensor:
        x, maps = self.stem(image), []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        maps = [maps[1], maps[2], self.pooling(x)]
        for level in (1, 0):
            coarse = functional.interpolate(maps[level + 1], scale_factor=2)
            maps[level] = self.top_down[level](torch.cat([coarse, maps[level]], dim=1))
        for level in (0, 1):
            fine = self.halve[level](maps[level])
            maps[level + 1] = self.bottom_up[level](torch.cat([fine, maps[level + 1]], dim=1))
        return torch.cat([head(x) for head, x in zip(self.heads, maps, strict=True)], dim=2)
