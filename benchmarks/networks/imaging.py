"""From a picture to a picture: ESRGAN, and Johnson's style transfer."""

import torch
from torch import Tensor, nn
from torch.nn import functional

SLOPE = 0.2


class Residual(nn.Sequential):
    def __init__(self, *layers: nn.Module, scale: float = 1) -> None:
        super().__init__(*layers)
        self.scale = scale

    def forward(self, input: Tensor) -> Tensor:
        y = super().forward(input)
        return input + (y if self.scale == 1 else y * self.scale)


class Dense(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        growth = width // 2
        self.layers = nn.ModuleList(
            nn.Conv2d(width + n * growth, growth, 3, 1, 1) for n in range(4)
        )
        self.last = nn.Conv2d(width + 4 * growth, width, 3, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        parts = [x]
        for layer in self.layers:
            parts.append(functional.leaky_relu(layer(torch.cat(parts, dim=1)), SLOPE))
        return x + self.last(torch.cat(parts, dim=1)) * 0.2


class Esrgan(nn.Sequential):
    """Four times as large. Each group has three dense blocks."""

    def __init__(self, groups: int = 6, width: int = 64) -> None:
        def convolution(inputs: int = width, outputs: int = width) -> nn.Module:
            return nn.Conv2d(inputs, outputs, 3, padding=1)

        trunk = (Residual(*(Dense(width) for _ in range(3)), scale=0.2) for _ in range(groups))
        layers = [convolution(inputs=3), Residual(*trunk, convolution())]
        for _ in range(2):
            layers += [nn.Upsample(scale_factor=2), convolution(), nn.LeakyReLU(SLOPE)]
        super().__init__(*layers, convolution(), nn.LeakyReLU(SLOPE), convolution(outputs=3))


def _reflected(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, padding_mode="reflect")


def _normed(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    return [_reflected(inputs, outputs, size, stride), nn.InstanceNorm2d(outputs, affine=True)]


class StyleTransfer(nn.Sequential):
    def __init__(self, blocks: int = 5, width: int = 32) -> None:
        layers = [*_normed(3, width, 9), nn.ReLU()]
        for inputs in (width, 2 * width):
            layers += [*_normed(inputs, 2 * inputs, stride=2), nn.ReLU()]
        wide = 4 * width
        for _ in range(blocks):
            layers.append(Residual(*_normed(wide, wide), nn.ReLU(), *_normed(wide, wide)))
        for outputs in (2 * width, width):
            layers += [nn.Upsample(scale_factor=2), *_normed(2 * outputs, outputs), nn.ReLU()]
        super().__init__(*layers, _reflected(width, 3, 9))
