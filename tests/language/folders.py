"""Folders of language models: tiny random ones and SmolLM2, from onnxruntime-genai's builder."""

import os
import subprocess
import sys
import warnings
from importlib.metadata import version

import numpy as np

from tests.models import zoo

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

VOCABULARY, END = 320, 2
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": END,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
# The class in transformers, and its settings.
ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", {}),
    "qwen3": ("Qwen3ForCausalLM", {"head_dim": 32}),
    "qwen3.5": ("Qwen3_5ForConditionalGeneration", _LINEAR),
    "phi3": ("Phi3ForCausalLM", {"original_max_position_embeddings": 512}),
    "lfm2": ("Lfm2ForCausalLM", {"layer_types": ["conv", "full_attention"]}),
    "gemma2": ("Gemma2ForCausalLM", {"head_dim": 16, "sliding_window": 8}),
    "experts": (
        "Lfm2MoeForCausalLM",
        {
            "layer_types": ["conv", "full_attention"],
            "num_dense_layers": 0,
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
        },
    ),
}


def write_tokenizer(folder):
    """Bytes, a few merges, and three special tokens."""
    import tokenizers
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import PreTrainedTokenizerFast

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|pad|>", "<|start|>", "<|end|>"],
        initial_alphabet=ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([np.sum.__doc__], trainer)
    names = {"bos_token": "<|start|>", "eos_token": "<|end|>", "pad_token": "<|pad|>"}
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **names)
    wrapped.save_pretrained(folder)


def _write_checkpoint(name, folder):
    import torch
    import transformers

    kind, settings = ARCHITECTURES[name]
    kind, settings = getattr(transformers, kind), _COMMON | settings
    if name == "qwen3.5":
        vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 64}
        settings = {"text_config": settings, "vision_config": vision, "tie_word_embeddings": False}
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings))
    with torch.no_grad():  # as they are drawn, weights are too small for context to matter
        for weights in model.parameters():
            if weights.ndim > 1:
                weights.normal_(0, 1.5 / weights.shape[-1] ** 0.5)
    model.save_pretrained(folder)
    write_tokenizer(folder)


def _build(source, target, precision, provider, options):
    from onnxruntime_genai.models import builder

    arguments = None, str(source), str(target), precision, provider, str(target.with_name("cache"))
    with warnings.catch_warnings(action="ignore"):
        options = builder.parse_extra_options(*arguments, ["hf_token=false", *options])
        builder.create_model(*arguments, **options)


def _cached(name, make):
    return zoo.cached(f"genai-{version('onnxruntime-genai')}/{name}", make)


def checkpoint(name):
    return _cached(name, lambda path: _write_checkpoint(name, path))


def tiny(name, precision="fp32", provider="cpu", *options):
    options = [*options, *["exclude_embeds=false"] * (name == "qwen3.5")]
    return _cached(
        "-".join([name, precision, provider, *options]),
        lambda path: _build(checkpoint(name), path, precision, provider, options),
    )


def smollm2(precision="fp32"):
    """In a process of its own, which gives the memory back."""

    def make(path):
        from huggingface_hub import snapshot_download

        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        folders = [
            "-i",
            snapshot_download(zoo.SMOLLM2[0], revision=zoo.SMOLLM2[1]),
            "-o",
            path,
            "-c",
            path.with_name("cache"),
        ]
        options = ["-p", precision, "--extra_options", "hf_token=false"]
        subprocess.run([*command, *folders, *options], check=True, capture_output=True)

    return zoo.downloaded(f"genai-{version('onnxruntime-genai')}/smollm2-{precision}", make)


def greedy(folder, prompt, count):
    """onnxruntime-genai's tokens on the CPU."""
    import onnxruntime_genai as genai

    model = genai.Model(str(folder))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(do_sample=False, max_length=len(prompt) + count)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0)[len(prompt) :].tolist()
