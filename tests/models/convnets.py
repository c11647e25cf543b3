"""Tiny convolutional networks, each keeping the blocks that set its family apart."""

import torch
from torch import nn
from torch.nn import functional


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Gate(nn.Sequential):
    def forward(self, x):
        return x * super().forward(x)


class Dense(nn.Sequential):
    def forward(self, x):
        return torch.cat([x, super().forward(x)], dim=1)


def conv(inputs, outputs, size, activation=nn.Identity, stride=1, groups=1, dilation=1):
    padding = size // 2 * dilation
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, padding, dilation, groups, bias=False),
        nn.BatchNorm2d(outputs),
        activation(),
    )


def classifier(channels):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


def mobilenet_v2():
    def inverted(inputs, outputs, stride=1):
        wide = inputs * 6
        return nn.Sequential(
            conv(inputs, wide, 1, nn.ReLU6),
            conv(wide, wide, 3, nn.ReLU6, stride, groups=wide),
            conv(wide, outputs, 1),
        )

    return nn.Sequential(
        conv(3, 8, 3, nn.ReLU6, stride=2),
        Residual(inverted(8, 8)),
        inverted(8, 12, stride=2),
        Residual(inverted(12, 12)),
        conv(12, 40, 1, nn.ReLU6),
        classifier(40),
    )


def mobilenet_v3():
    def inverted(inputs, wide, outputs, activation, stride=1):
        squeeze = [nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, 6, 1), nn.ReLU()]
        return nn.Sequential(
            conv(inputs, wide, 1, activation),
            conv(wide, wide, 5, activation, stride, groups=wide),
            Gate(*squeeze, nn.Conv2d(6, wide, 1), nn.Hardsigmoid()),
            conv(wide, outputs, 1),
        )

    return nn.Sequential(
        conv(3, 16, 3, nn.Hardswish, stride=2),
        inverted(16, 72, 24, nn.Hardswish, stride=2),
        Residual(inverted(24, 88, 24, nn.SiLU)),
        classifier(24),
        nn.Hardswish(),
        nn.Linear(10, 7),
    )


def resnext():
    def bottleneck(groups):
        grouped = conv(32, 32, 3, nn.ReLU, groups=groups)
        return Residual(conv(48, 32, 1, nn.ReLU), grouped, conv(32, 48, 1))

    return nn.Sequential(
        conv(3, 48, 7, nn.ReLU, stride=2),
        nn.MaxPool2d(3, stride=2, padding=1),
        bottleneck(groups=8),
        nn.ReLU(),
        bottleneck(groups=2),
        nn.ReLU(),
        classifier(48),
    )


def densenet():
    # Each norm comes before its activation and convolution, so it cannot be folded away.
    def layer(inputs, outputs, size):
        convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
        return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(), convolution)

    def block(inputs):
        return [Dense(layer(inputs + grown, 24, 1), layer(24, 6, 3)) for grown in (0, 6, 12)]

    return nn.Sequential(
        conv(3, 12, 3, nn.ReLU),
        nn.MaxPool2d(3, stride=2, ceil_mode=True),
        *block(12),
        layer(30, 15, 1),
        nn.AvgPool2d(2),
        *block(15),
        classifier(33),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine = conv(3, 8, 3, nn.LeakyReLU)
        self.middle = nn.Sequential(nn.MaxPool2d(2), conv(8, 16, 3, nn.ReLU))
        self.coarse = nn.Sequential(
            conv(16, 24, 3, nn.ReLU, stride=2),
            conv(24, 24, 3, nn.ReLU, dilation=2),
            nn.ConvTranspose2d(24, 16, 3, stride=2, padding=1, output_padding=1),
        )
        self.merge = conv(32, 12, 3, nn.ReLU)
        self.head = nn.Conv2d(20, 3, 1)

    def forward(self, x):
        fine = self.fine(x)
        middle = self.middle(fine)
        merged = self.merge(torch.cat([middle, self.coarse(middle)], dim=1))
        enlarged = functional.interpolate(merged, size=fine.shape[2:], mode="bilinear")
        return self.head(torch.cat([fine, enlarged], dim=1)).softmax(dim=1)


def style_transfer():
    return nn.Sequential(
        nn.ReflectionPad2d(2),
        nn.Conv2d(3, 12, 5, stride=2),
        nn.InstanceNorm2d(12, affine=True),
        nn.PReLU(12),
        Residual(nn.Conv2d(12, 12, 3, padding=1), nn.GroupNorm(3, 12), nn.SiLU()),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(12, 12, 3, padding=1),
        nn.PixelShuffle(2),
        nn.Tanh(),
    )
