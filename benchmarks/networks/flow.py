"""RAFT, which finds optical flow.

As in its authors' mixed precision, the correlations and the coordinates are in float32.
torchvision's cannot be given float16 weights.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

SCALE = 8  # pixels to a feature

Norm = Callable[[int], nn.Module]


def _unit(
    inputs: int, outputs: int, size: int, stride: int = 1, norm: Norm = nn.Identity
) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2)
    return nn.Sequential(convolution, norm(outputs), nn.ReLU())


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, norm: Norm) -> None:
        super().__init__()
        self.first = _unit(inputs, outputs, 3, stride, norm)
        self.second = _unit(outputs, outputs, 3, 1, norm)
        projection = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride), norm(outputs))
        self.shortcut = nn.Identity() if stride == 1 else projection

    def forward(self, x: Tensor) -> Tensor:
        return (self.shortcut(x) + self.second(self.first(x))).relu()


def _encoder(width: int, norm: Norm) -> nn.Module:
    layers = [_unit(3, inputs := width // 2, 7, 2, norm)]
    for outputs, stride in ((width // 2, 1), (3 * width // 4, 2), (width, 2)):
        layers += [Residual(inputs, outputs, stride, norm), Residual(outputs, outputs, 1, norm)]
        inputs = outputs
    return nn.Sequential(*layers, nn.Conv2d(width, 2 * width, 1))


class ConvGru(nn.Module):
    def __init__(self, width: int, size: tuple[int, int]) -> None:
        super().__init__()
        padding = size[0] // 2, size[1] // 2
        self.update, self.reset, self.candidate = (
            nn.Conv2d(3 * width, width, size, padding=padding) for _ in range(3)
        )

    def forward(self, state: Tensor, x: Tensor) -> Tensor:
        both = torch.cat([state, x], dim=1)
        update, reset = self.update(both).sigmoid(), self.reset(both).sigmoid()
        candidate = self.candidate(torch.cat([reset * state, x], dim=1)).tanh()
        return (1 - update) * state + update * candidate


class Raft(nn.Module):
    def __init__(self, steps: int = 12, width: int = 128, levels: int = 4, radius: int = 4) -> None:
        super().__init__()
        self.steps, self.width, self.levels, self.radius = steps, width, levels, radius
        self.features = _encoder(width, nn.InstanceNorm2d)
        self.context = _encoder(width, nn.Identity)
        samples, wide = levels * (2 * radius + 1) ** 2, 2 * width
        self.matches = nn.Sequential(_unit(samples, wide, 1), _unit(wide, 3 * width // 2, 3))
        self.flow = nn.Sequential(_unit(2, width, 7), _unit(width, width // 2, 3))
        self.motion = _unit(wide, width - 2, 3)
        self.grus = nn.ModuleList(ConvGru(width, size) for size in ((1, 5), (5, 1)))
        self.change = nn.Sequential(_unit(width, wide, 3), nn.Conv2d(wide, 2, 3, padding=1))
        self.mask = nn.Sequential(_unit(width, wide, 3), nn.Conv2d(wide, 9 * SCALE**2, 1))

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        pyramid = self.correlate(*self.features(torch.cat([first, second])).float().chunk(2))
        state, context = self.context(first).split(self.width, dim=1)
        state, context = state.tanh(), context.relu()
        origins = _grid(state.shape[2], state.shape[3], state.device).permute(2, 0, 1)
        flow = torch.zeros_like(state[:, :2], dtype=torch.float32)
        for _ in range(self.steps):
            matches, narrow = self.look_up(pyramid, origins + flow), flow.to(state.dtype)
            both = torch.cat([self.matches(matches.to(state.dtype)), self.flow(narrow)], dim=1)
            x = torch.cat([context, self.motion(both), narrow], dim=1)
            for gru in self.grus:
                state = gru(state, x)
            flow = flow + self.change(state).float()
        return _upsampled(flow.to(state.dtype), self.mask(state) / 4)

    def correlate(self, first: Tensor, second: Tensor) -> list[Tensor]:
        products = first.flatten(2).transpose(1, 2) @ second.flatten(2) / (2 * self.width) ** 0.5
        pyramid = [products.reshape(-1, 1, *second.shape[2:])]
        for _ in range(self.levels - 1):
            pyramid.append(functional.avg_pool2d(pyramid[-1], 2))
        return pyramid

    def look_up(self, pyramid: list[Tensor], places: Tensor) -> Tensor:
        (batch, _, height, width), side = places.shape, 2 * self.radius + 1
        window = _grid(side, side, places.device) - self.radius
        centres, samples = places.permute(0, 2, 3, 1).reshape(-1, 1, 1, 2), []
        for level, volume in enumerate(pyramid):
            x, y = (centres / 2**level + window).unbind(-1)
            rows, columns = map(int, volume.shape[2:])
            grid = torch.stack([x * (2 / (columns - 1)) - 1, y * (2 / (rows - 1)) - 1], dim=-1)
            sampled = functional.grid_sample(volume, grid, align_corners=True)
            samples.append(sampled.reshape(batch, height, width, -1))
        return torch.cat(samples, dim=-1).permute(0, 3, 1, 2)


def _grid(height: int, width: int, device: torch.device) -> Tensor:
    rows, columns = (torch.arange(size, device=device).float() for size in (height, width))
    return torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1], dim=-1)


def _upsampled(flow: Tensor, mask: Tensor) -> Tensor:
    """Each pixel's flow is a convex combination of nine coarse ones."""
    batch, _, height, width = flow.shape
    weights = mask.reshape(batch, 1, 9, SCALE, SCALE, height, width).softmax(dim=2)
    near = functional.unfold(SCALE * flow, 3, padding=1).reshape(batch, 2, 9, 1, 1, height, width)
    fine = (weights * near).sum(dim=2).permute(0, 1, 4, 2, 5, 3)
    return fine.reshape(batch, 2, SCALE * height, SCALE * width)
