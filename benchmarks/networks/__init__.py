"""The models as plain torch modules, with seeded random weights."""

from fnmatch import fnmatchcase
from importlib import import_module
from inspect import signature

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle

from benchmarks.architectures import Architecture
from benchmarks.models import MODELS, Decoder, Encoder, Speech
from benchmarks.networks import convolutional, decoder, encoders

CONVOLUTIONAL = {
    "resnet50": convolutional.resnet50,
    "upscaler": convolutional.Upscaler,
    "ocr": convolutional.Recogniser,
}

# Weights have a deviation of gain / sqrt(fan-in). These gains make the output depend on the input.
# Larger ones magnify rounding, until the WebGPU provider's float16 results miss the tolerance.
GAINS = {
    "reduce": 1.7,
    "spatial": 1.7,
    "expand": 0.25,
    "shortcut": 1.5,
    "query": 1.2,
    "narrow": 0.5,
    "detail": 3.0,
}
# Around zero, a deep stack of hard swishes either forgets its input or magnifies rounding.
BIASES = {"depthwise": 2.0, "pointwise": 2.0}


def build(model: str, dtype: str, *, fused: bool) -> nn.Module:
    """Return a model on the CPU, with the same weights in every process.

    `fused` uses PyTorch's own attention and RMS norm, in place of their formulas.
    """
    with _without_weights():
        network = _architecture(model, fused)
    generator, kind = torch.Generator().manual_seed(0), getattr(torch, dtype)
    drawn = {
        parameter: nn.Parameter(_draw(model, name, parameter.shape, generator).half().to(kind))
        for name, parameter in network.named_parameters()
    }
    # Tied weights come twice here, and stay tied.
    weights = {name: drawn[x] for name, x in network.named_parameters(remove_duplicate=False)}
    network.load_state_dict(weights, strict=False, assign=True)
    return network.eval().requires_grad_(False)


def _without_weights() -> RemovableHandle:
    """Put new parameters on the meta device, to skip their initialisation. Buffers stay real."""
    return register_module_parameter_registration_hook(
        lambda module, name, x: x if x.is_meta else nn.Parameter(x.to("meta"))
    )


def _architecture(model: str, fused: bool) -> nn.Module:
    match sizes := MODELS[model]:
        case Encoder():
            return encoders.Bert(sizes, fused)
        case Speech():
            return encoders.Whisper(sizes, fused)
        case Decoder():
            return decoder.Llama(sizes, fused)
        case Architecture():
            module, name = sizes.builder.split(".")
            builder = getattr(import_module(f"{__name__}.{module}"), name)
            choice = {"fused": fused} if "fused" in signature(builder).parameters else {}
            return builder(**sizes.options, **choice)
    return CONVOLUTIONAL[model]()


def _draw(model: str, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    values = torch.randn(shape, generator=generator)
    layer = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    gain, bias = GAINS.get(layer, 1.0), BIASES.get(layer, 0.0)
    if isinstance(sizes := MODELS[model], Architecture):
        gain = next((x for pattern, x in sizes.gains.items() if fnmatchcase(name, pattern)), 1.0)
        bias = sizes.bias
    # A vector that is no bias scales a norm or a branch.
    if len(shape) == 1 and "bias" not in name:
        return gain * (1 + values * 0.05)
    if len(shape) == 1:
        return bias + values * 0.02
    # Rows that sum to zero cancel the mean of the ReLU before them, as a trained batch norm does.
    # Left in, that mean grows with depth until it drowns the input.
    rows = values.flatten(1)
    rows -= rows.mean(dim=1, keepdim=True)
    return values.mul_(gain * rows.shape[1] ** -0.5)
