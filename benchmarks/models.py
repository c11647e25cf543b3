"""The models' sizes and inputs, and how close a result must be."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Inputs = dict[str, Array]

TOLERANCE = 2e-2


@dataclass(frozen=True)
class ResNet:
    blocks: tuple[int, ...]
    size: int = 224

    def draw(self, random: np.random.Generator, batch: int) -> Inputs:
        # Noise over patches of colour, since noise alone looks the same after global pooling.
        patch = self.size // 4
        colours = random.standard_normal((batch, 3, 4, 4), np.float32)
        noise = random.standard_normal((batch, 3, self.size, self.size), np.float32)
        pixels = colours.repeat(patch, axis=2).repeat(patch, axis=3) + noise / 2
        return {"pixel_values": pixels.astype(np.float16)}


@dataclass(frozen=True)
class Encoder:
    layers: int
    width: int
    heads: int = 12
    length: int = 128
    vocabulary: int = 30522

    def draw(self, random: np.random.Generator, batch: int) -> Inputs:
        lengths = random.integers(self.length // 4, self.length, (batch, 1))
        mask = (np.arange(self.length) < lengths).astype(np.int64)
        ids = random.integers(1, self.vocabulary, mask.shape) * mask
        # The same first token, so that the output differs only through attention.
        ids[:, 0] = 101
        return {"input_ids": ids, "attention_mask": mask}


MODELS: dict[str, ResNet | Encoder] = {
    "resnet50": ResNet(blocks=(3, 4, 6, 3)),
    "bert": Encoder(layers=12, width=768),
    "minilm": Encoder(layers=6, width=384),
}


@dataclass(frozen=True)
class Inference:
    """One model at one batch size and precision."""

    model: str
    batch: int = 1
    precision: str = "float16"

    @property
    def name(self) -> str:
        suffix = "" if self.precision == "float16" else f"-{self.precision}"
        return f"{self.model}-{self.batch}{suffix}"

    @property
    def dtype(self) -> str:
        """The type of its activations."""
        return "float32" if self.precision in ("float32", "int8") else "float16"

    def draw(self, random: np.random.Generator) -> Inputs:
        return cast(MODELS[self.model].draw(random, self.batch), self.dtype)


def cast(inputs: Inputs, dtype: str) -> Inputs:
    return {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in inputs.items()}


def relative_error(actual: Array, expected: Array) -> float:
    """Return the relative L2 error: infinite for a wrong shape or for values that are NaN."""
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return float("inf")
    expected = expected.astype(np.float64)
    # Not linalg.norm, whose threads would go on spinning while the next cell is timed.
    return float(np.sqrt(np.square(actual - expected).sum() / np.square(expected).sum()))
