"""Turns published checkpoints into ONNX files, as their users do."""

import warnings

import torch
from torch import nn


def _export(model, inputs, outputs, path):
    """`inputs` maps names to (example, changing axes), and `outputs` names to changing axes."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            model.eval(),
            tuple(example for example, _ in inputs.values()),
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: axes for name, (_, axes) in inputs.items()} | outputs,
            opset_version=17,
            dynamo=False,
        )


def _pretrained(kind, source):
    import transformers

    repository, revision = source
    loader = getattr(transformers, kind)
    return loader.from_pretrained(repository, revision=revision, dtype=torch.float32)


def resnet50(source, path):
    model = _pretrained("ResNetForImageClassification", source)
    pixels = torch.zeros(2, 3, 64, 64), {0: "batch", 2: "height", 3: "width"}
    _export(model, {"pixel_values": pixels}, {"logits": {0: "batch"}}, path)


def whisper_encoder(source, path):
    encoder = _pretrained("WhisperForConditionalGeneration", source).model.encoder
    features = torch.zeros(1, 80, 3000), {0: "batch"}
    _export(encoder, {"input_features": features}, {"audio": {0: "batch"}}, path)


class _WhisperDecoder(nn.Module):
    def __init__(self, whisper):
        super().__init__()
        self.decoder, self.head = whisper.model.decoder, whisper.proj_out

    def forward(self, tokens, audio):
        mask = torch.ones_like(tokens)  # without one, it uses an operator that cannot be exported
        states = self.decoder(tokens, mask, encoder_hidden_states=audio, use_cache=False)
        return self.head(states.last_hidden_state[:, -1])


def whisper_decoder(source, path):
    decoder = _WhisperDecoder(_pretrained("WhisperForConditionalGeneration", source))
    inputs = {
        "input_ids": (torch.ones(1, 4, dtype=torch.int64), {0: "batch", 1: "length"}),
        "audio": (torch.zeros(1, 50, 384), {0: "batch", 1: "frames"}),
    }
    _export(decoder, inputs, {"logits": {0: "batch"}}, path)


class _T5(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, mask, answer):
        return self.model(tokens, mask, answer, torch.ones_like(answer), use_cache=False).logits


def export_t5(model, path):
    question, answer = {0: "batch", 1: "question"}, {0: "batch", 1: "answer"}
    inputs = {
        "input_ids": (torch.ones(2, 9, dtype=torch.int64), question),
        "attention_mask": (torch.tensor([[1] * 8 + [0]] * 2), question),
        "decoder_input_ids": (torch.ones(2, 4, dtype=torch.int64), answer),
    }
    _export(_T5(model), inputs, {"logits": answer}, path)


def t5(source, path):
    export_t5(_pretrained("T5ForConditionalGeneration", source), path)


class _CachedDecoder(nn.Module):
    """A language model whose keys and values are plain inputs and outputs."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, mask, positions, *past):
        from transformers import DynamicCache

        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(tokens, mask, positions, cache, use_cache=True).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))


def language_model(source, path):
    model = _pretrained("AutoModelForCausalLM", source)
    config, new = model.config, {0: "batch", 1: "length"}
    inputs = {
        "input_ids": (torch.ones(2, 3, dtype=torch.int64), new),
        "attention_mask": (torch.ones(2, 8, dtype=torch.int64), {0: "batch", 1: "total"}),
        "position_ids": (torch.arange(5, 8).repeat(2, 1), new),
    }
    outputs = {"logits": new}
    for layer in range(config.num_hidden_layers):
        for kind in ("key", "value"):
            past = torch.zeros(2, config.num_key_value_heads, 5, config.head_dim)
            inputs[f"past.{layer}.{kind}"] = past, {0: "batch", 2: "past"}
            outputs[f"present.{layer}.{kind}"] = {0: "batch", 2: "total"}
    _export(_CachedDecoder(model), inputs, outputs, path)
