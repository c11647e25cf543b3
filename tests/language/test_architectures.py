"""Each kind of folder gives onnxruntime-genai's tokens, or the CPU provider's logits."""

import json
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest

import anygpu
from anygpu.language import cache
from tests.language import folders
from tests.ort import sessions

PROMPT = [5, 9, 200, 31, 77, 4, 90, 100, 17, 18, 44]


def reference_logits(folder, tokens):
    model = onnx.load(folder / "model.onnx")
    for attribute in (x for node in model.graph.node for x in node.attribute):
        if attribute.name == "accuracy_level":  # or it would round the activations to 8 bits
            attribute.i = 0
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    depth = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]["head_size"]
    sizes = {"batch_size": 1, "past_sequence_length": 0, "kv_cache_dim": depth}
    given = {"input_ids": [tokens], "attention_mask": [[1] * len(tokens)]}
    given["position_ids"], inputs = [range(len(tokens))], {}
    for x in session.get_inputs():
        if x.name in given:
            inputs[x.name] = np.array(given[x.name])
        else:
            dtype = np.float16 if "16" in x.type else np.float32
            inputs[x.name] = np.zeros([sizes.get(size, size) for size in x.shape], dtype)
    return session.run(["logits"], inputs)[0][0].astype(np.float32)


@pytest.mark.parametrize("name", folders.ARCHITECTURES)
def test_greedy_tokens_are_genais(load, name):
    expected = folders.greedy(folders.tiny(name), PROMPT, 20)
    assert len(set(expected)) > 5
    assert load(name).generate(PROMPT, max_tokens=20).tokens == expected


@pytest.mark.parametrize(
    ("recipe", "tolerance"),
    [
        (("llama", "int4"), 1e-4),
        (("experts",), 1e-4),
        (("experts", "int4"), 1e-4),
        (("llama", "int4", "dml"), 1e-2),
        (("llama", "int4", "NvTensorRtRtx"), 1e-2),
        (("llama", "int4", "webgpu", "enable_webgpu_graph=true"), 1e-2),
    ],
    ids=str,
)
def test_logits_are_the_cpu_providers(load, recipe, tolerance):
    model, expected = load(*recipe), reference_logits(folders.tiny(*recipe), PROMPT)
    held = cache.KeyValueCache(model._decoder)
    for length in (9, 10, 11):
        logits = held.read(np.array([PROMPT[:length]]), 0).numpy()[0]
        right = expected[length - 1]
        assert np.linalg.norm(logits - right) <= tolerance * np.linalg.norm(right)


def test_a_sliding_window_fills_its_cache_in_place_and_then_shifts(device, monkeypatch):
    monkeypatch.setattr("anygpu.language.folder._LEAST_SLACK", 6)
    model = anygpu.LanguageModel(folder := folders.tiny("gemma2"), device, fallback=False)
    held, expected = cache.KeyValueCache(model._decoder), folders.greedy(folder, PROMPT, 30)
    assert model.generate(PROMPT, max_tokens=30).tokens == expected
    buffers = []
    for length in range(1, 30):
        held.read(np.array([(PROMPT + expected)[:length]]), 0)
        buffers.append(held._held.values()["past_key_values.0.key"]._buffer)
    assert 3 <= len(set(buffers)) <= 7


def test_only_the_last_tokens_logits_are_computed(llama):
    llama.generate(list(range(100, 140)), max_tokens=1)
    *_, head = (x for x in llama.report().dispatches if "product" in x.kernel)
    assert head.kernel.startswith("vector_product")


def test_a_step_takes_six_dispatches_a_layer(llama):
    llama.generate(PROMPT, max_tokens=3)
    layers = [x for x in llama.report().dispatches if not x.kernel.startswith("reduce")]
    assert len(layers) == 2 * 6 + 1


def test_experts_in_cudas_own_layout_are_refused(device, tmp_path):
    for path in folders.tiny("experts", "int4").iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    config = json.loads((path := tmp_path / "genai_config.json").read_text())
    config["model"]["decoder"]["session_options"]["provider_options"] = [{"cuda": {}}]
    path.write_text(json.dumps(config))
    with pytest.raises(anygpu.ModelError, match="qmoe_weights_prepacked=0"):
        anygpu.LanguageModel(tmp_path, device)
    with pytest.raises(anygpu.ModelError, match="qmoe_weights_prepacked=0"):
        anygpu.Session(tmp_path / "model.onnx", device)
    with pytest.raises(Exception, match="qmoe_weights_prepacked=0"):
        sessions.session(str(tmp_path / "model.onnx"))


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_the_cpu_gives_the_same_tokens(load, name):
    on_cpu = anygpu.LanguageModel(folders.tiny(name), "cpu")
    for prompt in (PROMPT, [*PROMPT[:6], 7, 8]):
        for settings in ({}, {"top_p": 0.8, "top_k": 9, "seed": 1, "repetition_penalty": 1.2}):
            replies = [x.generate(prompt, max_tokens=8, **settings) for x in (on_cpu, load(name))]
            assert replies[0] == replies[1]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """As Optimum and Transformers.js have a decoder: traced, with positions and all logits."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class Step(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, tokens, mask, positions, *past):
            held = DynamicCache()
            for layer in range(2):
                held.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = self.model(tokens, mask, positions, held).logits
            return logits, *(x for layer in held.layers for x in (layer.keys, layer.values))

    folder, source = tmp_path_factory.mktemp("exported"), folders.checkpoint("llama")
    for path in (*source.glob("*.json"), source / "chat_template.jinja"):
        (folder / path.name).write_bytes(path.read_bytes())
    (folder / "onnx").mkdir()
    parts = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]
    lengths = {"input_ids": "length", "attention_mask": "past + length", "position_ids": "length"}
    inputs = {name: {0: "batch_size", 1: length} for name, length in lengths.items()}
    inputs |= {f"past_key_values.{part}": {0: "batch_size", 2: "past"} for part in parts}
    outputs = {"logits": {0: "batch_size", 1: "length"}}
    outputs |= {f"present.{part}": {0: "batch_size", 2: "past + length"} for part in parts}
    example = torch.ones(2, 3).long(), torch.ones(2, 8).long(), torch.arange(5, 8).repeat(2, 1)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            Step(AutoModelForCausalLM.from_pretrained(source)).eval(),
            (*example, *(torch.zeros(2, 2, 5, 16) for _ in parts)),
            folder / "onnx" / "model.onnx",
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=inputs | outputs,
            opset_version=17,
            dynamo=False,
        )
    return folder


def test_a_traced_export_gives_the_same_tokens(exported, device, llama):
    prompts = [PROMPT, PROMPT[:4]]
    expected = llama.generate(prompts, max_tokens=9)
    model = anygpu.LanguageModel(exported, device, fallback=False)
    assert model.generate(prompts, max_tokens=9) == expected
    named = anygpu.LanguageModel(exported / "onnx" / "model.onnx", device, fallback=False)
    assert named.generate(PROMPT, max_tokens=9) == expected[0]
    assert named.context_length == 512


@pytest.mark.models
def test_smollm2(device):
    model = anygpu.LanguageModel(folder := folders.smollm2(), device, fallback=False)
    chat = model.chat(max_tokens=12)
    answers = ["".join(chat.send(x)) for x in ("What is the capital of France?", "And of Italy?")]
    assert "Paris" in answers[0] and "Rome" in answers[1]

    from transformers import AutoTokenizer

    question = chat.messages[:1]
    theirs = AutoTokenizer.from_pretrained(folder)
    prompt = theirs.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    reply = model.generate(question, max_tokens=12)
    assert reply.tokens == [
        x for x in folders.greedy(folder, prompt, 12) if x != theirs.eos_token_id
    ]
    assert (reply.text, reply.finish_reason) == (theirs.decode(reply.tokens), "stop")
