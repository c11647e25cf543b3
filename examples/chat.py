"""A terminal chat with SmolLM2-135M-Instruct, whose key-value cache stays on the GPU.

The first start downloads the model and exports it to ONNX, which needs torch and transformers
(and onnxruntime for --int4). Later starts need only tokenizers.
"""

import argparse
import time
import warnings

import numpy as np
import platformdirs
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import anygpu

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
FOLDER = platformdirs.user_cache_path("anygpu-examples") / f"smollm2-{REVISION[:8]}"
CONTEXT = 8192
SYSTEM = "<|im_start|>system\nYou are a helpful AI assistant named SmolLM."
TURN = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def download_tokenizer(path):
    Tokenizer.from_pretrained(REPOSITORY, REVISION).save(str(path))


def export(path):
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class Step(torch.nn.Module):
        """Takes and gives the cache as plain tensors, and gives only the last token's logits."""

        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, tokens, mask, positions, *past):
            cache = DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = self.model(tokens, mask, positions, cache, logits_to_keep=1).logits
            return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    model = AutoModelForCausalLM.from_pretrained(REPOSITORY, revision=REVISION, dtype=torch.float32)
    config = model.config
    names = [f"{n}.{kind}" for n in range(config.num_hidden_layers) for kind in ("key", "value")]
    axes = {"tokens": {1: "length"}, "mask": {1: "total"}, "positions": {1: "length"}}
    axes |= {f"past.{name}": {2: "past"} for name in names}
    presents = {f"present.{name}": {2: "total"} for name in names}
    example = torch.ones(1, 3).long(), torch.ones(1, 8).long(), torch.arange(5, 8)[None]
    past = [torch.zeros(1, config.num_key_value_heads, 5, config.head_dim) for _ in names]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            Step(model).eval(),
            (*example, *past),
            path,
            input_names=list(axes),
            output_names=["logits", *presents],
            dynamic_axes=axes | presents,
            opset_version=17,
            dynamo=False,
        )


def quantize(path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(str(cached("model.onnx", export)), block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def cached(name, make):
    path = FOLDER / name
    if not path.exists():
        print(f"Making {path}")
        FOLDER.mkdir(parents=True, exist_ok=True)
        make(unfinished := FOLDER / f"unfinished-{name}")
        unfinished.replace(path)
    return path


class Conversation:
    def __init__(self, session):
        self.session, self.length = session, 0
        pasts = [x for x in session.inputs if x.name.startswith("past.")]
        self.state = anygpu.State({x.name.replace("past", "present"): x.name for x in pasts})
        self.empty = {x.name: np.zeros((*x.shape[:2], 0, x.shape[3]), x.dtype) for x in pasts}

    def next_token(self, tokens):
        """Add `tokens` to the cache, and return the likeliest one to follow."""
        total = self.length + len(tokens)
        inputs = {
            "tokens": np.array([tokens], np.int64),
            "mask": np.ones((1, total), np.int64),
            "positions": np.arange(self.length, total)[None],
        }
        outputs = self.session.run(inputs if self.length else inputs | self.empty, self.state)
        self.length = total
        return int(outputs["logits"].argmax())


def answer(conversation, tokenizer, prompt, most):
    token, end = conversation.next_token(prompt), tokenizer.token_to_id("<|im_end|>")
    stream, count, start = DecodeStream(), 0, time.perf_counter()
    while token != end and count < most:
        print(stream.step(tokenizer, token) or "", end="", flush=True)
        token, count = conversation.next_token([token]), count + 1
    print(f"\n[{count} tokens, {count / (time.perf_counter() - start):.1f} a second]")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--int4", action="store_true", help="keep the weights in 4 bits")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--most", type=int, default=256, help="tokens in an answer")
    options = parser.parse_args(arguments)

    tokenizer = Tokenizer.from_file(str(cached("tokenizer.json", download_tokenizer)))
    model = cached("int4.onnx", quantize) if options.int4 else cached("model.onnx", export)
    session = anygpu.Session(model, options.device, precision="fp16")
    print(f"Loading onto {session.device.info.name}. Ctrl-D or Ctrl-C ends the chat.")
    conversation = Conversation(session)
    # In two parts, so that the kernels for a prompt and those for one token are both ready.
    *first, last = tokenizer.encode(SYSTEM).ids
    conversation.next_token(first)
    conversation.next_token([last])

    try:
        while True:
            prompt = tokenizer.encode(TURN.format(input("> "))).ids
            if (room := CONTEXT - conversation.length - len(prompt)) <= 0:
                raise SystemExit(f"The chat would pass the model's limit of {CONTEXT:,} tokens.")
            answer(conversation, tokenizer, prompt, min(options.most, room))
    except (EOFError, KeyboardInterrupt):
        print()


if __name__ == "__main__":
    main()
