"""The wide benchmark's architectures, by field: what builds each, and what it is given."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

PATCHES = 4  # along each axis of a signal
TOPIC = 16  # distinct words in a text


@dataclass(frozen=True)
class Signal:
    """Noise over patches, since noise alone looks the same after global pooling."""

    shape: tuple[int, ...]

    def draw(self, random: np.random.Generator, batch: int) -> NDArray[Any]:
        channels, *sides = self.shape
        patches = random.standard_normal((batch, channels, *[PATCHES] * len(sides)), np.float32)
        for axis, side in enumerate(sides, 2):
            patches = patches.take(np.arange(side) * PATCHES // side, axis)
        noise = random.standard_normal(patches.shape, np.float32)
        return (patches + noise / 2).astype(np.float16, order="C")


@dataclass(frozen=True)
class Text:
    """Few words, since the mean of many different tokens is the same for any text."""

    length: int
    vocabulary: int

    def draw(self, random: np.random.Generator, batch: int) -> NDArray[Any]:
        return random.choice(random.integers(1, self.vocabulary, TOPIC), (batch, self.length))


@dataclass(frozen=True)
class Architecture:
    builder: str  # in networks/, as module.name
    inputs: dict[str, Signal | Text]  # without the batch, in the order that the network takes them
    options: dict[str, Any] = field(default_factory=dict)  # the builder's arguments
    gains: dict[str, float] = field(default_factory=dict)  # by a pattern of the weights' names
    bias: float = 0  # around zero, a deep stack of SiLUs forgets its input or magnifies rounding
    batch: int = 1

    def draw(self, random: np.random.Generator, batch: int) -> dict[str, NDArray[Any]]:
        return {name: each.draw(random, batch) for name, each in self.inputs.items()}


def _signals(**shapes: tuple[int, ...]) -> dict[str, Signal | Text]:
    return {name: Signal(shape) for name, shape in shapes.items()}


def _pixels(*shape: int) -> dict[str, Signal | Text]:
    return _signals(pixel_values=shape)


TRANSFORMERS, TORCHVISION = "libraries.Transformers", "libraries.Torchvision"

FIELDS = {
    "diffusion": {
        "sd-vae": Architecture("diffusion.VaeDecoder", _signals(latents=(4, 64, 64))),
        "sd-unet": Architecture(
            "diffusion.UNet", _signals(latents=(4, 64, 64), timestep=(1,), text=(77, 768)), batch=2
        ),
        "dit": Architecture(
            "diffusion_transformers.DiT",
            _signals(latents=(4, 64, 64), timestep=(1,)),
            {"layers": 14},
            batch=2,
        ),
        "flux": Architecture(
            "diffusion_transformers.Flux",
            _signals(image=(4096, 64), text=(512, 4096), timestep=(1,), positions=(4608, 3)),
        ),
    },
    "recognition": {
        "convnext": Architecture(
            TRANSFORMERS,
            _pixels(3, 224, 224),
            {"model": "ConvNextForImageClassification", "num_labels": 1000},
            batch=8,
        ),
        "swin": Architecture(
            TRANSFORMERS,
            _pixels(3, 224, 224),
            {"model": "SwinForImageClassification", "num_labels": 1000},
            batch=8,
        ),
        "efficientnet": Architecture(
            TORCHVISION,
            _pixels(3, 224, 224),
            {"model": "efficientnet_b0"},
            {"*.weight": 1.42},
            bias=0.5,
            batch=32,
        ),
        "r3d": Architecture(
            TORCHVISION, _pixels(3, 16, 112, 112), {"model": "r3d_18"}, {"*.weight": 1.3}, batch=2
        ),
        "yolo": Architecture(
            "detection.Yolo", _pixels(3, 640, 640), gains={"*.weight": 1.4}, bias=0.5
        ),
    },
    "segmentation": {
        "sam": Architecture("libraries.Sam", _pixels(3, 1024, 1024)),
        "deeplab": Architecture(
            TORCHVISION,
            _pixels(3, 512, 512),
            {"model": "deeplabv3_resnet50", "weights_backbone": None},
            {"*.conv3.weight": 0.3, "*.weight": 1.6},
        ),
        "segformer": Architecture(
            TRANSFORMERS,
            _pixels(3, 512, 512),
            {"model": "SegformerForSemanticSegmentation", "num_labels": 150},
        ),
        "vitmatte": Architecture(
            TRANSFORMERS,
            _pixels(4, 512, 512),
            {
                "model": "VitMatteForImageMatting",
                "fusion_hidden_sizes": [256, 128, 64, 32],
                "convstream_hidden_sizes": [48, 96, 192],
                "backbone_config": {
                    "model_type": "vitdet",
                    "num_channels": 4,
                    "hidden_size": 384,
                    "num_attention_heads": 6,
                    "window_size": 14,
                    "window_block_indices": [0, 1, 3, 4, 6, 7, 9, 10],
                    "residual_block_indices": [2, 5, 8, 11],
                    "out_features": ["stage12"],
                },
            },
            {"*.decoder.*.weight": 1.5},
        ),
        "unet3d": Architecture("volumes.UNet", _signals(volume=(1, 96, 96, 96))),
    },
    "imaging": {
        "esrgan": Architecture("imaging.Esrgan", _pixels(3, 256, 256)),
        "style": Architecture("imaging.StyleTransfer", _pixels(3, 720, 1280)),
        "depth-anything": Architecture(
            TRANSFORMERS, _pixels(3, 518, 518), {"model": "DepthAnythingForDepthEstimation"}
        ),
        "raft": Architecture("flow.Raft", _signals(first=(3, 368, 496), second=(3, 368, 496))),
    },
    "speech": {
        "whisper-small": Architecture(
            "libraries.WhisperEncoder",
            _signals(input_features=(80, 3000)),
            {
                "d_model": 768,
                "encoder_layers": 12,
                "encoder_attention_heads": 12,
                "encoder_ffn_dim": 3072,
            },
        ),
        "wav2vec2": Architecture(
            TRANSFORMERS, _signals(input_values=(160_000,)), {"model": "Wav2Vec2ForCTC"}
        ),
        "hifigan": Architecture(
            TRANSFORMERS,
            _signals(spectrogram=(625, 80)),
            {"model": "SpeechT5HifiGan", "normalize_before": False},
            {"*.upsampler.*": 2},
        ),
        "lstm": Architecture("recurrent.Lstm", _signals(features=(400, 256)), batch=4),
    },
    "text": {
        "modernbert": Architecture(
            "libraries.TextEncoder", {"input_ids": Text(4096, 50368)}, {"model": "ModernBertModel"}
        ),
        "qwen3": Architecture(
            "libraries.Causal",
            {"input_ids": Text(2048, 151669)},
            {
                "model": "Qwen3Model",
                "vocab_size": 151669,
                "hidden_size": 1024,
                "intermediate_size": 3072,
                "num_hidden_layers": 28,
                "num_attention_heads": 16,
                "num_key_value_heads": 8,
            },
        ),
        "t5": Architecture(
            "libraries.TextEncoder",
            {"input_ids": Text(512, 32128)},
            {
                "model": "T5EncoderModel",
                "d_model": 768,
                "d_ff": 2048,
                "num_layers": 12,
                "num_heads": 12,
                "feed_forward_proj": "gated-gelu",
            },
            # T5 does not scale its scores, and leaves that to its queries' weights.
            {"*.q.weight": 0.125},
            batch=4,
        ),
    },
}
ARCHITECTURES = {name: each for members in FIELDS.values() for name, each in members.items()}


def first_by_digest(names: Iterable[str], count: int) -> set[str]:
    """Return a sample that nobody chose."""
    return set(sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest())[:count])
