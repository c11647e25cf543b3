"""One training script, on CUDA and on anygpu's device."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn

from benchmarks.contenders import Contender, Trainer
from benchmarks.networks import trained
from benchmarks.workloads import Training

LOSS_SCALE = 1024.0


def _start(training: Training) -> tuple[nn.Module, tuple[Tensor, ...]]:
    torch.manual_seed(0)
    network = getattr(trained, training.network)(*training.sizes)
    return network, network.batch(*training.batch)


def _reference(training: Training, folder: Path) -> list[Tensor]:
    """The first step's loss and gradients, in float32 on the CPU. One process computes them."""
    path = folder / f"{training.name}.pt"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            network, batch = _start(training)
            (loss := network(*batch)).backward()
            torch.save(
                [loss.detach(), *(x.grad for x in network.parameters())],
                partial := path.with_suffix(".part"),
            )
            partial.replace(path)
    return list(torch.load(path, mmap=True))


def _error(found: list[Tensor], expected: list[Tensor]) -> float:
    """The worst tensor's error in its length, or along its reference.

    Rounding flips some ReLUs, which adds a tenth of noise across a gradient on any device. That
    averages out only over many elements, so the vectors count as one, each with the same weight.
    """
    pairs = [
        (x.double() / y.norm(), y.double() / y.norm()) for x, y in zip(found, expected, strict=True)
    ]
    vectors = tuple(
        map(torch.cat, zip(*(pair for pair in pairs if pair[0].dim() == 1), strict=True))
    )
    errors = []
    for x, y in (vectors, *(pair for pair in pairs if pair[0].dim() != 1)):
        errors += [x.norm() / y.norm() - 1, (x * y).sum() / y.square().sum() - 1]
    return float(torch.stack(errors).nan_to_num(torch.inf).abs().max())


def trainer(
    training: Training, folder: Path, device: str, compiled: Callable[[Any], Any] = lambda x: x
) -> Trainer:
    """A step in float16 autocast, with GradScaler and fused AdamW, on a batch that is resident."""
    torch.set_grad_enabled(True)
    network, batch = _start(training)
    network, batch = network.to(device), tuple(x.to(device) for x in batch)
    optimiser = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)
    scaler, forward = torch.amp.GradScaler(device, LOSS_SCALE), compiled(network)

    def step() -> float:
        optimiser.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = forward(*batch)
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        return float(loss.item())

    def check() -> float:
        loss = step()  # which leaves the gradients unscaled
        found = [torch.tensor(loss), *(x.grad.cpu() for x in network.parameters())]
        error = _error(found, _reference(training, folder))
        return error if min(step() for _ in range(3)) < loss else float("inf")

    return Trainer(step, check)


class Eager(Contender):
    def __init__(self, device: str) -> None:
        # Only here, since the added device would displace CUDA as PyTorch's accelerator.
        import anygpu.torch

        anygpu.torch.use(device)
        anygpu.torch.allow_fallback(False)
        self._info = anygpu.torch.device().info

    def describe(self) -> dict[str, Any]:
        info = self._info
        names = {"device": info.name, "driver": info.driver, "api": info.api}
        return {"torch": str(torch.__version__), **names}

    def trainer(self, training: Training, folder: Path) -> Trainer:
        return _checked(trainer(training, folder, "anygpu"))


class Compiled(Eager):
    def trainer(self, training: Training, folder: Path) -> Trainer:
        return _checked(trainer(training, folder, "anygpu", torch.compile(backend="anygpu")))


def _checked(loaded: Trainer) -> Trainer:
    """Our first steps compile, and time nothing, so they need no quiet machine."""
    error = loaded.check()
    return Trainer(loaded.step, lambda: error)
