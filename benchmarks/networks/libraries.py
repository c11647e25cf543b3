"""Architectures that transformers and torchvision define, each giving one tensor."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Library(nn.Module):
    """Folds batch norms and weight norms, as a deployed network has them."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        for parent in list(network.modules()):
            _fold_batch_norms(parent)
            if parametrize.is_parametrized(parent, "weight"):
                parametrize.remove_parametrizations(parent, "weight")
                # Where gradients are off, that leaves a buffer, which would not be drawn.
                parent.weight = nn.Parameter(parent.weight)

    def forward(self, x: Tensor) -> Tensor:
        y = self.network(x)
        first: Tensor = y if isinstance(y, Tensor) else next(iter(y.values()))
        return first


def _fold_batch_norms(parent: nn.Module) -> None:
    """The convolution's bias stands for the batch norm that follows it."""
    before = None
    for name, layer in list(parent.named_children()):
        if isinstance(before, CONVOLUTIONS) and isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
            before.bias = nn.Parameter(torch.empty(before.out_channels))
            setattr(parent, name, nn.Identity())
        before = layer


class Torchvision(Library):
    def __init__(self, model: str, **options: Any) -> None:
        super().__init__(import_module("torchvision.models").get_model(model, **options))


class Transformers(Library):
    """`fused` takes PyTorch's own attention, where the architecture can use it."""

    def __init__(self, model: str, fused: bool, module: str = "transformers", **sizes: Any) -> None:
        kind = getattr(import_module(module), model)
        super().__init__(
            kind(kind.config_class(**sizes, attn_implementation=None if fused else "eager"))
        )


class TextEncoder(Transformers):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).mean(dim=1)


class Causal(Transformers):
    """Reads a prompt. With no mask, fused attention takes its fastest kernel, the causal one."""

    def __init__(self, model: str, fused: bool, **sizes: Any) -> None:
        super().__init__(model, fused, use_cache=False, **sizes)
        self.fused = fused

    def forward(self, x: Tensor) -> Tensor:
        mask, length, dtype = None, x.shape[1], self.network.dtype
        if not self.fused:
            mask = torch.full((length, length), torch.finfo(dtype).min, dtype=dtype).triu(1)
        return self.network(x, {"full_attention": mask}).last_hidden_state.mean(dim=1)


class WhisperEncoder(Transformers):
    def __init__(self, fused: bool, **sizes: Any) -> None:
        module = "transformers.models.whisper.modeling_whisper"
        super().__init__("WhisperEncoder", fused, module, **sizes)


class Sam(Transformers):
    def __init__(self, fused: bool, **sizes: Any) -> None:
        super().__init__("SamVisionModel", fused, **sizes)
        for layer in self.modules():
            if hasattr(layer, "get_rel_pos"):
                layer.get_rel_pos = _relative_positions  # type: ignore[assignment]


def _relative_positions(queries: int, keys: int, table: Tensor) -> Tensor:
    """transformers makes these indices on the host, which a CUDA graph cannot capture."""
    rows, columns = (torch.arange(size, device=table.device) for size in (queries, keys))
    return table[rows[:, None] - columns + (keys - 1)]
