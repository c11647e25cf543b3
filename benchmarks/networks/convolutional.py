"""ResNet-50, the shipped upscaler's architecture, and a text recogniser."""

from torch import Tensor, nn
from torch.nn import functional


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


def resnet50() -> nn.Module:
    layers = [nn.Conv2d(3, 64, 7, 2, padding=3), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        width = 64 << stage
        for block in range(blocks):
            layers.append(Bottleneck(channels, width, stride=2 if stage and not block else 1))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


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
