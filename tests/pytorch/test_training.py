"""Whole networks train as they do on the CPU, and with no help from it."""

import functools

import pytest
import torch
import transformers

import anygpu.torch
from tests.pytorch.networks import NETWORKS, gpt2, resnet, train


@pytest.fixture(autouse=True)
def nothing_falls_back():
    torch._dynamo.reset()
    yield
    assert not anygpu.torch.fallbacks()


@functools.cache
def on_cpu(network):
    return train(network, "cpu")


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("network", NETWORKS)
def test_losses_follow_the_cpus(network, compiled):
    expected = on_cpu(network)
    assert expected[-1] < expected[0] - 0.1
    assert train(network, "anygpu", compiled=compiled) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("network", "compiled"), [pytest.param(resnet, False, marks=pytest.mark.slow), (gpt2, True)]
)
def test_mixed_precision_stays_near(network, compiled):
    found = train(network, "anygpu", steps=3, compiled=compiled, autocast=torch.float16)
    assert found == pytest.approx(on_cpu(network)[:3], abs=2e-2)


@pytest.mark.models
def test_distilgpt2_generates_the_cpus_tokens():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The GPU is", return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=8, do_sample=False)
    found = model.to("anygpu").generate(**prompt.to("anygpu"), max_new_tokens=8, do_sample=False)
    assert found.device.type == "anygpu" and found.tolist() == expected.tolist()
