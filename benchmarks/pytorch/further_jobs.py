"""Jobs from further fields, which run only if they are named."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.pytorch.jobs import Setting, Step


def resnet(on: Setting) -> Step:
    """The usual recipe for ImageNet: SGD with momentum, and a scaled loss."""
    from torchvision.models import resnet50

    side, model = on.size(224, 32), on.built(resnet50)
    x, forward = on.noise(on.size(64, 2), 3, side, side), on.compiled(model)
    labels, scaler = on.tokens(len(x)) % 100, torch.amp.GradScaler(on.device)
    optimiser = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, weight_decay=1e-4)

    def step() -> Tensor:
        optimiser.zero_grad()
        with torch.autocast(on.device, torch.float16):
            loss = functional.cross_entropy(forward(x), labels, label_smoothing=0.1)
        scaled: Any = scaler.scale(loss)
        scaled.backward()
        scaler.step(optimiser)
        scaler.update()
        return loss.detach().cpu()

    return step


def lstm(on: Setting) -> Step:
    """A language model in float32. PyTorch compiles no recurrent layer."""
    width, words = on.size(512, 8), on.size(30000, 100)
    embed, layers, head = model = on.built(
        lambda: nn.ModuleList(
            [nn.Embedding(words, width), nn.LSTM(width, width, 2), nn.Linear(width, words)]
        )
    )
    x = on.tokens(on.size(64, 4), 32)

    def loss() -> Tensor:
        return functional.cross_entropy(head(layers(embed(x))[0]).flatten(0, 1), x.flatten())

    return on.training(model, loss, None)


def recommender(on: Setting) -> Step:
    """Bags of 20 items, of which a few are popular, in float32."""
    rows, batch = on.size(500_000, 100), on.size(4096, 8)

    def make() -> nn.Module:
        top = nn.Sequential(nn.Linear(256, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 1))
        return nn.ModuleList([*(nn.EmbeddingBag(rows, 64, mode="sum") for _ in range(4)), top])

    *tables, top = model = on.built(make)
    items, clicks = (on.noise(batch, 20).sigmoid() ** 8 * rows).long(), on.noise(batch, 1).sigmoid()

    def loss() -> Tensor:
        features = torch.cat([table(items) for table in tables], 1)
        return functional.binary_cross_entropy_with_logits(top(features), clicks)

    return on.training(model, on.compiled(loss), None)


def translator(on: Setting) -> Step:
    """T5-small on a padded batch. Its attention has a bias that is trained."""
    from transformers import AutoConfig, T5ForConditionalGeneration

    sizes = {"d_model": on.size(512, 16), "vocab_size": on.size(32128, 128)}
    config = AutoConfig.for_model(
        "t5", num_layers=on.size(6, 1), decoder_start_token_id=0, dropout_rate=0.0, **sizes
    )
    model = on.built(partial(T5ForConditionalGeneration, config))
    x, labels = on.tokens(16, on.size(512, 12)), on.tokens(16, on.size(128, 6))
    (mask := torch.ones_like(x))[::2, x.shape[1] // 2 :] = 0
    forward = partial(on.compiled(model), x, attention_mask=mask, labels=labels, use_cache=False)
    return on.training(model, lambda: forward().loss, torch.bfloat16)


def segmenter(on: Setting) -> Step:
    from torchvision.models.segmentation import deeplabv3_mobilenet_v3_large as deeplab

    side, model = on.size(512, 32), on.built(partial(deeplab, weights_backbone=None))
    x, forward = on.noise(on.size(8, 2), 3, side, side), on.compiled(model)
    labels = on.tokens(len(x), side, side) % 21
    return on.training(
        model, lambda: functional.cross_entropy(forward(x)["out"], labels), torch.float16
    )


FURTHER_JOBS: dict[str, Callable[[Setting], Step]] = {
    job.__name__: job for job in (resnet, lstm, recommender, translator, segmenter)
}
