"""The models' sizes and inputs, and how close a result must be."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.architectures import ARCHITECTURES

Array = NDArray[Any]
Inputs = dict[str, Array]

TOLERANCE = 2e-2
# Each rounding that flips moves later ones, so ONNX Runtime's own optimisations exceed TOLERANCE.
QDQ_TOLERANCE = 1e-1


@dataclass(frozen=True)
class Picture:
    height: int
    width: int

    def draw(self, random: np.random.Generator, batch: int) -> Inputs:
        # Noise over patches of colour, since noise alone looks the same after global pooling.
        colours = random.standard_normal((batch, 3, 4, 4), np.float32)
        noise = random.standard_normal((batch, 3, self.height, self.width), np.float32)
        patches = colours.repeat(self.height // 4, axis=2).repeat(self.width // 4, axis=3)
        return {"pixel_values": (patches + noise / 2).astype(np.float16)}


@dataclass(frozen=True)
class Speech:
    layers: int
    width: int
    heads: int
    bands: int = 80
    frames: int = 3000

    def draw(self, random: np.random.Generator, batch: int) -> Inputs:
        features = random.standard_normal((batch, self.bands, self.frames), np.float32)
        return {"input_features": features.astype(np.float16)}


@dataclass(frozen=True)
class Encoder:
    layers: int
    width: int
    heads: int = 12
    length: int = 128
    shortest: int | None = None  # if it takes any length from this to `length`
    vocabulary: int = 30522

    def draw(self, random: np.random.Generator, batch: int) -> Inputs:
        """Return padded texts. If the length may vary, there is one of each, in a random order."""
        if self.shortest is None:
            lengths = random.integers(self.length // 4, self.length, batch)
        else:
            lengths = random.permutation(np.arange(self.shortest, self.length + 1))
        mask = (np.arange(self.length) < lengths[:, None]).astype(np.int64)
        ids = random.integers(1, self.vocabulary, mask.shape) * mask
        return {"input_ids": ids, "attention_mask": mask}

    def calls(self, inputs: Inputs) -> list[Inputs]:
        """Return each text alone, without its padding."""
        return [
            {name: x[row : row + 1, :length] for name, x in inputs.items()}
            for row, length in enumerate(inputs["attention_mask"].sum(axis=1))
        ]


@dataclass(frozen=True)
class Decoder:
    """It decodes `tokens` more after `past`. The last `timed` have a median context of 512."""

    layers: int
    width: int
    heads: int
    key_heads: int
    hidden: int
    vocabulary: int
    rotary_base: float = 1e5
    past: int = 416
    tokens: int = 160
    timed: int = 128

    @property
    def depth(self) -> int:
        return self.width // self.heads

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def carried(self) -> dict[str, str]:
        """The outputs that hold the cache, and the input that each becomes."""
        names = (f"{layer}.{kind}" for layer in range(self.layers) for kind in ("key", "value"))
        return {f"present.{name}": f"past.{name}" for name in names}

    def draw(self, random: np.random.Generator, batch: int) -> Inputs:
        total, shape = self.past + self.tokens, (batch, self.key_heads, self.past, self.depth)
        return {
            "input_ids": random.integers(0, self.vocabulary, (batch, self.tokens)),
            "attention_mask": np.ones((batch, total), np.int64),
            "position_ids": np.tile(np.arange(self.past, total), (batch, 1)),
        } | {
            name: random.standard_normal(shape, np.float32).astype(np.float16)
            for name in self.carried.values()
        }

    def calls(self, inputs: Inputs) -> list[Inputs]:
        """Return a call for each token. Only the first is given the past."""
        first, *others = (
            {
                "input_ids": inputs["input_ids"][:, token : token + 1],
                "attention_mask": inputs["attention_mask"][:, : self.past + token + 1],
                "position_ids": inputs["position_ids"][:, token : token + 1],
            }
            for token in range(self.tokens)
        )
        return [inputs | first, *others]


MODELS: dict[str, Any] = {
    "resnet50": Picture(224, 224),
    "bert": Encoder(layers=12, width=768),
    "minilm": Encoder(layers=6, width=384),
    "minilm-any": Encoder(layers=6, width=384, length=256, shortest=8),
    "smollm2": Decoder(layers=30, width=576, heads=9, key_heads=3, hidden=1536, vocabulary=49152),
    "whisper": Speech(layers=4, width=384, heads=6),
    "upscaler": Picture(540, 960),
    "ocr": Picture(48, 320),
    **ARCHITECTURES,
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
        return "float32" if self.precision == "float32" or self.int8 else "float16"

    @property
    def int8(self) -> bool:
        """Quantised as it runs, or beforehand with QuantizeLinear and DequantizeLinear."""
        return self.precision in ("int8", "qdq")

    @property
    def quantisation(self) -> str | None:
        return None if self.precision == self.dtype else self.precision

    @property
    def sizes(self) -> Any:
        return MODELS[self.model]

    @property
    def dynamic(self) -> bool:
        """Whether its lengths vary, so that `sizes.calls` splits its inputs into many calls."""
        return isinstance(self.sizes, Decoder) or getattr(self.sizes, "shortest", None) is not None

    def draw(self, random: np.random.Generator) -> Inputs:
        return cast(self.sizes.draw(random, self.batch), self.dtype)

    def example(self) -> Inputs:
        """Return the inputs of one call, to export and to load with."""
        inputs = self.draw(np.random.default_rng(0))
        return self.sizes.calls(inputs)[0] if self.dynamic else inputs


def cast(inputs: Inputs, dtype: str) -> Inputs:
    return {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in inputs.items()}


def relative_error(actual: Array, expected: Array) -> float:
    """Return the relative L2 error: infinite for a wrong shape or for values that are NaN."""
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return float("inf")
    expected = expected.astype(np.float64)
    # Not linalg.norm, whose threads would go on spinning while the next cell is timed.
    return float(np.sqrt(np.square(actual - expected).sum() / np.square(expected).sum()))
