"""A 3D U-Net of the kind that segments medical scans."""

from itertools import pairwise

import torch
from torch import Tensor, nn


def _stage(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    layers = []
    for channels, step in ((inputs, stride), (outputs, 1)):
        convolution = nn.Conv3d(channels, outputs, 3, step, padding=1)
        layers += [convolution, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 320), classes: int = 3) -> None:
        super().__init__()
        pairs = list(pairwise(widths))
        self.enter, self.leave = _stage(1, widths[0]), nn.Conv3d(widths[0], classes, 1)
        self.down = nn.ModuleList(_stage(fine, coarse, 2) for fine, coarse in pairs)
        pairs.reverse()
        self.widen = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, 2, 2) for fine, coarse in pairs)
        self.up = nn.ModuleList(_stage(2 * fine, fine) for fine, _ in pairs)

    def forward(self, volume: Tensor) -> Tensor:
        x, skips = self.enter(volume), []
        for stage in self.down:
            skips.append(x)
            x = stage(x)
        for widen, stage in zip(self.widen, self.up, strict=True):
            x = stage(torch.cat([widen(x), skips.pop()], dim=1))
        return self.leave(x)
