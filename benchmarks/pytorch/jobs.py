"""Each job builds a model from its library, with seeded weights, and gives one step of its work."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Step = Callable[[], Tensor]  # its result is on the host


@dataclass(frozen=True)
class Setting:
    device: str
    compiled: Callable[[Any], Any]
    is_tiny: bool  # small enough for a driver in software

    def size(self, usual: int, tiny: int) -> int:
        return tiny if self.is_tiny else usual

    def tokens(self, *shape: int) -> Tensor:
        return torch.randint(5, self.size(30000, 100), shape).to(self.device)

    def noise(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape).to(self.device, dtype)

    def built(self, make: Callable[[], Any], dtype: torch.dtype = torch.float32) -> Any:
        return make().to(dtype).to(self.device)

    def training(
        self, model: nn.Module, loss: Callable[[], Tensor], dtype: torch.dtype | None
    ) -> Step:
        optimiser = torch.optim.AdamW(
            [x for x in model.parameters() if x.requires_grad], 1e-5, fused=True
        )

        def step() -> Tensor:
            optimiser.zero_grad()
            with torch.autocast(self.device, dtype, enabled=dtype is not None):
                value = loss()
            value.backward()
            optimiser.step()
            return value.detach().cpu()

        return step


def _shuffled(lengths: range) -> Iterator[int]:
    return itertools.cycle(random.Random(0).sample(lengths, len(lengths)))


def _llama(on: Setting, dtype: torch.dtype) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    width = on.size(2048, 64)
    sizes = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "vocab_size": on.size(32000, 128),
    }
    heads = {"num_attention_heads": on.size(32, 4), "num_key_value_heads": on.size(8, 2)}
    config: Any = LlamaConfig
    make = partial(LlamaForCausalLM, config(num_hidden_layers=on.size(8, 1), **sizes, **heads))
    return on.built(make, dtype)


def lora(dtype: torch.dtype, batch: int, length: int, on: Setting) -> Step:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(_llama(on, dtype), LoraConfig(r=16, target_modules="all-linear"))
    x, forward = on.tokens(batch, on.size(length, 24)), on.compiled(model)
    return on.training(model, lambda: forward(input_ids=x, labels=x, use_cache=False).loss, dtype)


def generate(dtype: torch.dtype, on: Setting) -> Step:
    """Each call reaches lengths that no call before it did."""
    model, count = _llama(on, dtype).eval(), on.size(16, 2)
    lengths = _shuffled(range(40, 720, 17))
    model.forward = on.compiled(model.forward)
    options = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}

    def step() -> Tensor:
        x = on.tokens(1, next(lengths))
        found = model.generate(x, output_logits=True, return_dict_in_generate=True, **options)
        return found.logits[0].cpu()

    return step


def unet(on: Setting) -> Step:
    from diffusers import UNet2DConditionModel

    widths = (32,) * 4 if on.is_tiny else (320, 640, 1280, 1280)
    make: Any = partial(UNet2DConditionModel, block_out_channels=widths, cross_attention_dim=768)
    model, side = on.compiled(on.built(make, torch.float16)), on.size(64, 8)
    x, text = (on.noise(*x, dtype=torch.float16) for x in ((2, 4, side, side), (2, 77, 768)))
    return torch.no_grad()(lambda: model(x, 500, text).sample.cpu())


def bert(choices: range, on: Setting) -> Step:
    """Padding to a batch's longest text makes the lengths change."""
    from transformers import AutoConfig, BertForSequenceClassification

    width = on.size(768, 48)
    sizes = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "vocab_size": on.size(30522, 128),
    }
    config = AutoConfig.for_model("bert", num_hidden_layers=on.size(12, 1), **sizes)
    model = on.built(partial(BertForSequenceClassification, config))
    lengths, forward = _shuffled(choices), on.compiled(model)
    labels = torch.zeros(16, dtype=torch.long, device=on.device)
    return on.training(
        model,
        lambda: forward(input_ids=on.tokens(16, next(lengths)), labels=labels).loss,
        torch.float16,
    )


def _classifier(on: Setting, model: Any, *shape: int) -> Step:
    x, forward = on.noise(*shape), on.compiled(model)
    return on.training(model, lambda: forward(x).float().square().mean(), torch.float16)


def convnext(on: Setting) -> Step:
    from torchvision.models import convnext_tiny

    side = on.size(224, 32)
    return _classifier(on, on.built(convnext_tiny), on.size(32, 2), 3, side, side)


def detector(on: Setting) -> Step:
    """Faster R-CNN, whose sizes depend on what it finds. So only its backbone is compiled."""
    from torchvision.models.detection import fasterrcnn_resnet50_fpn

    side = on.size(800, 64)
    make = partial(fasterrcnn_resnet50_fpn, weights_backbone=None, min_size=side)
    model, x = on.built(make).eval(), on.noise(2, 3, side, side).sigmoid()
    model.backbone = on.compiled(model.backbone)

    @torch.no_grad()
    def step() -> Tensor:
        with torch.autocast(on.device, torch.float16):
            return model([*x])[0]["scores"][:10].cpu()

    return step


def speech(on: Setting) -> Step:
    """Whisper's encoder, from the waveform."""
    from transformers import AutoConfig, WhisperModel

    layers, frames = on.size(12, 1), on.size(1500, 20)
    heads = {"encoder_attention_heads": 12, "decoder_attention_heads": 12, "decoder_layers": 1}
    sizes = {"d_model": on.size(768, 48), "encoder_ffn_dim": on.size(3072, 64), **heads}
    config = AutoConfig.for_model(
        "whisper", encoder_layers=layers, max_source_positions=frames, **sizes
    )
    model = on.compiled(on.built(lambda: WhisperModel(config).encoder, torch.float16).eval())
    sound, filters = on.noise(on.size(8, 1), 320 * frames), on.noise(80, 201).abs()
    window = torch.hann_window(400).to(on.device)

    @torch.no_grad()
    def step() -> Tensor:
        power = torch.stft(sound, 400, 160, window=window, return_complex=True)[..., :-1].abs() ** 2
        features = (filters @ power).log10().half()
        return model(features).last_hidden_state.mean(1).cpu()

    return step


def graph_network(on: Setting) -> Step:
    """Three layers of GraphSAGE on a whole graph, in float32."""
    nodes, width = on.size(100_000, 50), on.size(256, 8)
    layers = on.built(lambda: nn.ModuleList(nn.Linear(2 * width, width) for _ in range(3)))
    sources, targets = torch.randint(nodes, (2, 10 * nodes)).to(on.device)

    def loss(x: Tensor) -> Tensor:
        for layer in layers:
            around = torch.zeros_like(x).index_add(0, targets, x.index_select(0, sources)) / 10
            x = layer(torch.cat([x, around], 1)).relu()
        return x.square().mean()

    return on.training(layers, partial(on.compiled(loss), on.noise(nodes, width)), None)


def neural_field(on: Setting) -> Step:
    """A small network in float32 that is fitted to a differential equation, by second gradients."""
    width = on.size(128, 8)
    hidden = (x for _ in range(4) for x in (nn.Linear(width, width), nn.Tanh()))
    model = on.built(lambda: nn.Sequential(nn.Linear(2, width), *hidden, nn.Linear(width, 1)))
    points = on.noise(on.size(16384, 20), 2).requires_grad_()

    def loss() -> Tensor:
        (slopes,) = torch.autograd.grad((y := model(points)).sum(), points, create_graph=True)
        return (slopes[:, :1] + y * slopes[:, 1:] - 1).square().mean()

    return on.training(model, loss, None)


JOBS: dict[str, Callable[[Setting], Step]] = {
    "lora-bfloat16": partial(lora, torch.bfloat16, 2, 2048),
    "lora-float16": partial(lora, torch.float16, 2, 2048),
    "lora-8192": partial(lora, torch.bfloat16, 1, 8192),
    "generate-bfloat16": partial(generate, torch.bfloat16),
    "generate-float16": partial(generate, torch.float16),
    "unet": unet,
    "bert-new-lengths": partial(bert, range(96, 160)),
    "bert-one-length": partial(bert, range(127, 128)),
    "convnext": convnext,
    "detector": detector,
    "speech": speech,
    "graph-network": graph_network,
    "neural-field": neural_field,
}
# Their dropout differs between devices, or rounding changes what they find.
UNCOMPARED = ("bert-new-lengths", "bert-one-length", "convnext", "detector", "segmenter")
# cuDNN's attention plans anew for each length, which would make CUDA look several times slower.
NEW_LENGTHS = ("generate-bfloat16", "generate-float16", "bert-new-lengths")
