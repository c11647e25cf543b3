"""ResNet-50, the shipped upscaler's architecture, and a text recogniser."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

Layer = Callable[[int, int, int, int], nn.Module]  # of inputs, outputs, size and stride


def _folded(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    """The convolution's bias stands for its folded batch norm."""
    return nn.Conv2d(inputs, outputs, size, stride, size // 2)


class Bottleneck(nn.Module):
    """ResNet v1.5's block."""

    def __init__(self, inputs: int, width: int, stride: int, layer: Layer) -> None:
        super().__init__()
        self.reduce, self.spatial = layer(inputs, width, 1, 1), layer(width, width, 3, stride)
        self.expand = layer(width, 4 * width, 1, 1)
        same = inputs == 4 * width and stride == 1
        self.shortcut = nn.Identity() if same else layer(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.expand(self.spatial(self.reduce(x).relu_()).relu_())
        return y.add_(self.shortcut(x)).relu_()


def resnet(layer: Layer, blocks: tuple[int, ...], width: int) -> nn.Sequential:
    layers = [layer(3, channels := width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for stage, count in enumerate(blocks):
        for block in range(count):
            stride = 2 if stage and not block else 1
            layers.append(Bottleneck(channels, width << stage, stride, layer))
            channels = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def resnet50() -> nn.Module:
    return resnet(_folded, (3, 4, 6, 3), 64)


class Upscaler(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in ((3, 32), (32, 32), (32, 24)):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(inplace=True)]
        self.detail = nn.Conv2d(24, 12, 3, padding=1)
        self.features = nn.Sequential(*layers)

    def forward(self, image: Tensor) -> Tensor:
        detail = functional.pixel_shuffle(self.detail(self.features(image - 0.5)), 2)
        return detail + functional.interpolate(image, scale_factor=2)


class Separable(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: tuple[int, int]) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(inputs, inputs, size, stride, size // 2, groups=inputs)
        self.pointwise = nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return functional.hardswish(self.pointwise(functional.hardswish(self.depthwise(x))))


class Recogniser(nn.Module):
    """A depthwise CNN of the size used for OCR. It scores characters at 40 places on a line."""

    # Channels, window and stride.
    BLOCKS = (
        (32, 3, (1, 1)),
        (64, 3, (1, 1)),
        (64, 3, (1, 1)),
        (128, 3, (2, 1)),
        (128, 3, (1, 1)),
        (240, 3, (1, 2)),
        *[(240, 5, (1, 1))] * 4,
        (480, 5, (2, 1)),
        (480, 5, (1, 1)),
        (480, 5, (2, 1)),
        (480, 5, (1, 1)),
    )

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Conv2d(3, channels := 16, 3, 2, padding=1)]
        for outputs, size, stride in self.BLOCKS:
            layers.append(Separable(channels, outputs, size, stride))
            channels = outputs
        self.features = nn.Sequential(*layers, nn.AvgPool2d((3, 2)))
        self.head = nn.Sequential(nn.Linear(channels, 120), nn.Linear(120, 6625))

    def forward(self, line: Tensor) -> Tensor:
        scores: Tensor = self.head(self.features(line).permute(0, 2, 3, 1))
        return scores
