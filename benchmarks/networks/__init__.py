"""The models as plain torch modules, with seeded random weights."""

import torch
from torch import Tensor, nn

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
    # On the meta device, to skip the default initialisation.
    with torch.device("meta"):
        network = _architecture(model, fused)
    generator, kind = torch.Generator().manual_seed(0), getattr(torch, dtype)
    drawn = {
        parameter: nn.Parameter(_draw(name, parameter.shape, generator).half().to(kind))
        for name, parameter in network.named_parameters()
    }
    # Tied weights come twice here, and stay tied.
    weights = {name: drawn[x] for name, x in network.named_parameters(remove_duplicate=False)}
    network.load_state_dict(weights, assign=True)
    return network.eval().requires_grad_(False)


def _architecture(model: str, fused: bool) -> nn.Module:
    match sizes := MODELS[model]:
        case Encoder():
            return encoders.Bert(sizes, fused)
        case Speech():
            return encoders.Whisper(sizes, fused)
        case Decoder():
            return decoder.Llama(sizes, fused)
    return CONVOLUTIONAL[model]()


def _draw(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    values = torch.randn(shape, generator=generator)
    layer = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    if name.endswith("norm.weight"):
        return 1 + values * 0.05
    if len(shape) == 1:
        return BIASES.get(layer, 0.0) + values * 0.02
    # Rows that sum to zero cancel the mean of the ReLU before them, as a trained batch norm does.
    # Left in, that mean grows with depth until it drowns the input.
    rows = values.flatten(1)
    rows -= rows.mean(dim=1, keepdim=True)
    return values.mul_(GAINS.get(layer, 1.0) * rows.shape[1] ** -0.5)
