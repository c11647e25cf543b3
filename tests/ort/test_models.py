"""Published models through the provider. ONNX Runtime's profile must show that it ran them."""

import numpy as np
import pytest

from tests.models import samples, test_generation, test_real_models, test_speech, zoo
from tests.models.matching import assert_near, on_cpu
from tests.ort.sessions import profiled, session

pytestmark = pytest.mark.models


@pytest.fixture
def on_provider(tmp_path):
    opened = []

    def runner(path):
        opened.append(ours := session(path, tmp_path))
        names = [output.name for output in ours.get_outputs()]
        return lambda feed: dict(zip(names, ours.run(names, feed), strict=True))

    yield runner
    for groups, others in map(profiled, opened):
        assert groups and not others


def speech():
    return test_speech.whisper_features(test_speech.reference_speech())


def transcript_so_far():
    prompt = np.array([test_speech.whisper_prompt()], np.int64)
    return {"input_ids": prompt, **on_cpu(zoo.whisper_encoder())(speech())}


FEEDS = {
    zoo.minilm: lambda: test_real_models.minilm_feeds()[:2],
    zoo.minilm_fused: lambda: test_real_models.minilm_feeds()[:1],
    zoo.resnet50: lambda: test_real_models.resnet50_feeds()[:1],
    zoo.ocr_detector: lambda: test_real_models.ocr_detector_feeds()[:1],
    zoo.ocr_recogniser: lambda: test_real_models.ocr_recogniser_feeds()[:1],
    zoo.ocr_classifier: lambda: test_real_models.ocr_classifier_feeds()[:2],
    zoo.magika: lambda: [{"bytes": samples.files(3)}],
    zoo.whisper_decoder: lambda: [transcript_so_far()],
    zoo.whisper_encoder: lambda: [speech()],
    zoo.piper: lambda: [test_speech.piper_feed("Hello!")],
}
SLOW = (zoo.whisper_encoder, zoo.whisper_decoder, zoo.piper)


@pytest.mark.parametrize(
    "fetch",
    [pytest.param(x, id=x.__name__, marks=[pytest.mark.slow] * (x in SLOW)) for x in FEEDS],
)
def test_matches_the_cpu(on_provider, fetch):
    ours, reference = on_provider(fetch()), on_cpu(fetch())
    for feed in FEEDS[fetch]():
        outputs = ours(feed)
        for name, expected in reference(feed).items():
            assert (outputs[name].shape, outputs[name].dtype) == (expected.shape, expected.dtype)
            assert_near(outputs[name], expected, name)


def test_int8_minilm(on_provider):
    feed = test_real_models.minilm_feeds()[0]
    states = [next(iter(run(zoo.minilm_int8())(feed).values())) for run in (on_provider, on_cpu)]
    actual, expected = (each.ravel() / np.linalg.norm(each) for each in states)
    assert actual @ expected >= 0.99


def test_silero_vad(on_provider):
    wave, rate = test_speech.reference_speech(), test_speech.RATE
    actual, expected = (
        test_speech.speech_probabilities(x, wave, rate) for x in (on_provider, on_cpu)
    )
    assert_near(actual[0], expected[0], "the probabilities")


@pytest.mark.slow
@pytest.mark.parametrize("fetch", [zoo.smollm2, zoo.smollm2_int4], ids=["float", "int4"])
def test_smollm2(on_provider, fetch):
    from tokenizers import Tokenizer

    prompt = Tokenizer.from_file(str(zoo.smollm2_tokenizer())).encode(test_generation.PROMPT).ids
    actual, expected = (
        test_generation.generate(test_generation.passing_arrays(runner(fetch())), prompt)
        for runner in (on_provider, on_cpu)
    )
    assert actual[0] == expected[0]
    assert_near(np.array(actual[1]), np.array(expected[1]), "the logits")
