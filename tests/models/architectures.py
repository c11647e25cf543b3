"""Tiny seeded models of well-known families, as torch's two exporters spell them."""

import hashlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import nn

from tests.models import applications, convnets, zoo

VOCABULARY = 100
ENCODER = {
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "intermediate_size": 80,
}
TEXT_ENCODER = {**ENCODER, "vocab_size": VOCABULARY, "max_position_embeddings": 80}


@dataclass(frozen=True)
class Tokens:
    """Batches of token ids, with every row but the first padded."""

    sizes: tuple = ((3, 19), (1, 7), (2, 70))
    padding: int = 0

    @property
    def axes(self):
        return {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}

    def draw(self, random, batch, length):
        lengths = [length, *random.integers(2, length, batch - 1)]
        mask = np.arange(length) < np.array(lengths)[:, None]
        ids = np.where(mask, random.integers(2, VOCABULARY, mask.shape), self.padding)
        return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


@dataclass(frozen=True)
class Images:
    sizes: tuple = ((2, 32, 32), (1, 45, 37), (3, 24, 50))
    any_size: bool = True

    @property
    def axes(self):
        spatial = {2: "height", 3: "width"} if self.any_size else {}
        return {"pixel_values": {0: "batch", **spatial}}

    def draw(self, random, batch, height, width):
        # Each image has a tint, since noise alone looks the same after global pooling.
        pixels = random.normal(random.normal(size=(batch, 3, 1, 1)), 1, (batch, 3, height, width))
        return {"pixel_values": pixels.astype(np.float32)}


@dataclass(frozen=True)
class Latents:
    """What a diffusion model denoises, the time, and the states of a prompt."""

    sizes: tuple = ((2, 8, 12, 7), (1, 16, 10, 3))

    @property
    def axes(self):
        return {
            "latents": {0: "batch", 2: "height", 3: "width"},
            "timestep": {0: "batch"},
            "context": {0: "batch", 1: "length"},
        }

    def draw(self, random, batch, height, width, length):
        context = (batch, length, applications.DiffusionUNet.CONTEXT)
        return {
            "latents": random.standard_normal((batch, 4, height, width), np.float32),
            "timestep": random.integers(1, 1000, batch),
            "context": random.standard_normal(context, np.float32),
        }


class Transformers(nn.Module):
    """A model of the `transformers` library, giving only its last hidden state."""

    def __init__(self, family, attention="eager", **settings):
        from transformers import AutoConfig, AutoModel

        super().__init__()
        config = AutoConfig.for_model(family, **settings)
        self.model = AutoModel.from_config(config, attn_implementation=attention)

    def forward(self, x, mask=None):
        masks = {} if mask is None else {"attention_mask": mask}
        return self.model(x, **masks).last_hidden_state


@dataclass(frozen=True)
class Architecture:
    family: str
    build: Callable[[], nn.Module]
    inputs: Tokens | Images | Latents
    exporter: str
    opset: int
    more_outputs: tuple = ()

    @property
    def name(self):
        return f"{self.family}-{self.exporter}-{self.opset}"

    def feeds(self, seed=0):
        random = np.random.default_rng(seed)
        return [self.inputs.draw(random, *size) for size in self.inputs.sizes]

    def path(self):
        return zoo.cached(f"architectures-{_fingerprint()}/{self.name}.onnx", self._export)

    def _export(self, path):
        example = tuple(torch.from_numpy(array) for array in self.feeds()[0].values())
        axes = self.inputs.axes
        if self.exporter == "dynamo":
            shapes = [dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes.values()]
            options = {"dynamo": True, "dynamic_shapes": shapes, "external_data": False}
        else:
            options = {"dynamo": False, "dynamic_axes": axes}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                _seeded(self.build),
                example,
                path,
                input_names=list(axes),
                output_names=["output", *self.more_outputs],
                opset_version=self.opset,
                verbose=False,
                **options,
            )


@torch.no_grad()
def _seeded(build):
    """Default weights are so small that outputs ignore inputs, and their biases are zero."""
    torch.manual_seed(0)
    model = build().eval()
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim > 1:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
        elif name.endswith(("bias", "running_mean")):
            tensor.normal_(0, 0.1)
        else:
            tensor.uniform_(0.7, 1.3)
    return model


def _fingerprint():
    files = __file__, applications.__file__, convnets.__file__
    sources = [Path(file).read_text(encoding="utf-8") for file in files]
    versions = [version(package) for package in ("torch", "transformers", "onnxscript")]
    return hashlib.sha256("".join(sources + versions).encode()).hexdigest()[:8]


bert = partial(Transformers, "bert", **TEXT_ENCODER)
roberta = partial(Transformers, "roberta", **TEXT_ENCODER)
distilbert = partial(
    Transformers, "distilbert", dim=64, n_layers=2, n_heads=2, hidden_dim=96, vocab_size=VOCABULARY
)
vit = partial(Transformers, "vit", image_size=32, patch_size=8, **ENCODER)
convnext = partial(Transformers, "convnext", num_stages=2, hidden_sizes=[20, 40], depths=[1, 2])
swin = partial(
    Transformers,
    "swin",
    image_size=32,
    patch_size=2,
    embed_dim=16,
    depths=[2, 2],
    num_heads=[2, 4],
    window_size=4,
)

PATCHES = Images(((2, 32, 32), (1, 32, 32), (5, 32, 32)), any_size=False)
MULTIPLES_OF_FOUR = Images(((2, 32, 32), (1, 44, 20), (3, 16, 28)))

ARCHITECTURES = [
    Architecture("bert-eager", partial(bert, "eager"), Tokens(), "dynamo", 18),
    Architecture("bert-sdpa", partial(bert, "sdpa"), Tokens(), "dynamo", 20),
    Architecture("bert-sdpa", partial(bert, "sdpa"), Tokens(), "torchscript", 14),
    Architecture("distilbert-eager", partial(distilbert, "eager"), Tokens(), "torchscript", 14),
    Architecture("roberta-sdpa", partial(roberta, "sdpa"), Tokens(padding=1), "torchscript", 17),
    Architecture("vit-eager", partial(vit, "eager"), PATCHES, "torchscript", 11),
    Architecture("vit-sdpa", partial(vit, "sdpa"), PATCHES, "dynamo", 23),
    Architecture("convnext", convnext, Images(), "torchscript", 13),
    Architecture("mobilenet-v2", convnets.mobilenet_v2, Images(), "torchscript", 11),
    Architecture("mobilenet-v3", convnets.mobilenet_v3, Images(), "dynamo", 18),
    Architecture("resnext", convnets.resnext, Images(), "dynamo", 20),
    Architecture("densenet", convnets.densenet, Images(), "torchscript", 13),
    Architecture("unet", convnets.UNet, MULTIPLES_OF_FOUR, "torchscript", 11),
    Architecture("style-transfer", convnets.style_transfer, Images(), "dynamo", 18),
    Architecture("rrdb", applications.rrdb, MULTIPLES_OF_FOUR, "torchscript", 17),
    Architecture("u2net", applications.U2Net, Images(), "torchscript", 11, ("matte",)),
    Architecture(
        "yolo", applications.Yolo, MULTIPLES_OF_FOUR, "torchscript", 17, ("scores", "boxes")
    ),
    Architecture("swin", swin, PATCHES, "torchscript", 17),
    Architecture("diffusion", applications.DiffusionUNet, Latents(), "dynamo", 18),
]
