"""Tiny models of the libraries, with seeded weights, and a way to see that the GPU has worked."""

import contextlib

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import anygpu.torch

WORDS = ["pad", "unknown", *(f"w{n}" for n in range(62))]


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": len(WORDS)}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **layers))


def tokenizer():
    own = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "unknown"))
    own.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=own, pad_token="pad")


@contextlib.contextmanager
def on_the_gpu():
    """It must submit work, and no operator may fall back."""
    timeline = anygpu.torch.device()._queue.timeline
    before = timeline._newest
    yield
    anygpu.torch.synchronize()
    assert timeline._newest > before and not anygpu.torch.fallbacks()
