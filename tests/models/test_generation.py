"""SmolLM2 decodes with its key-value cache."""

from functools import partial

import numpy as np
import pytest

import anygpu
from tests.models import zoo
from tests.models.matching import assert_near, on_cpu, on_gpu

pytestmark = [pytest.mark.models, pytest.mark.slow]

PROMPT = "The capital of France is"
LAYERS, HEADS, DEPTH = 30, 3, 64
STEPS = 8
CARRIED = {
    f"present.{layer}.{kind}": f"past.{layer}.{kind}"
    for layer in range(LAYERS)
    for kind in ("key", "value")
}


def passing_arrays(run):
    cache = {}

    def step(inputs):
        outputs = run(cache | inputs)
        cache.update({past: outputs[present] for present, past in CARRIED.items()})
        return outputs

    return step


def generate(run, prompt):
    """The greedy tokens, and the logits that each was chosen from."""
    empty = dict.fromkeys(CARRIED.values(), np.zeros((1, HEADS, 0, DEPTH), np.float32))
    tokens, seen, logits = list(prompt), 0, []
    for _ in range(STEPS):
        inputs = {
            "input_ids": np.array([tokens[seen:]], np.int64),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(seen, len(tokens), dtype=np.int64)[None],
        }
        logits.append(run(inputs if seen else inputs | empty)["logits"][0, -1])
        seen = len(tokens)
        tokens.append(int(logits[-1].argmax()))
    return tokens[len(prompt) :], logits


@pytest.mark.parametrize("model", [zoo.smollm2, zoo.smollm2_int4], ids=["float", "int4"])
def test_smollm2_generates_the_cpu_providers_tokens(model):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(zoo.smollm2_tokenizer()))
    prompt = tokenizer.encode(PROMPT).ids
    expected_tokens, expected_logits = generate(passing_arrays(on_cpu(model())), prompt)
    assert "Paris" in tokenizer.decode(expected_tokens)

    tokens, logits = generate(partial(on_gpu(model()), state=anygpu.State(CARRIED)), prompt)
    assert tokens == expected_tokens
    for step, (actual, expected) in enumerate(zip(logits, expected_logits, strict=True)):
        assert_near(actual, expected, f"the logits of step {step}")
