"""Published models, exported for ranges of sizes, match the CPU provider from C.

CI runs those that are not slow. With ANYGPU_TEST_PROFILES=all, each is exported for every profile.
"""

import os

import numpy as np
import pytest

from tests.export.driving import Driver, built, export
from tests.models import samples, zoo
from tests.models import test_generation as generation
from tests.models import test_real_models as real
from tests.models import test_speech as speech
from tests.models.matching import assert_near, on_cpu

pytestmark = pytest.mark.models
slow = pytest.mark.slow
PROFILES = [] if os.environ.get("ANYGPU_TEST_PROFILES") == "all" else ["--profile=addresses"]


def exported(folder, model, *options):
    return Driver(built(export(folder, model, *PROFILES, *options)))


def compared(folder, model, feeds, *options):
    on_the_cpu = on_cpu(model)
    with exported(folder, model, *options) as driver:
        session = driver.open()
        for feed in feeds:
            expected = on_the_cpu(feed)
            for name, actual in session.like(feed, expected).items():
                assert actual.shape == expected[name].shape, name
                yield actual, expected[name]


def assert_matches(folder, model, feeds, *options):
    for actual, expected in [*compared(folder, model, feeds, *options)]:
        assert_near(actual, expected, f"an output of shape {actual.shape}")


@pytest.mark.parametrize("model", [zoo.minilm, pytest.param(zoo.minilm_fused, marks=slow)])
def test_minilm(tmp_path, model):
    sizes = "--size=batch_size=1..32", "--size=sequence_length=1..512"
    feeds = real.minilm_feeds()
    assert_matches(tmp_path, model(), [*feeds, {k: x[:, :1] for k, x in feeds[1].items()}], *sizes)


@slow
def test_int8_minilm(tmp_path):
    for pair in [*compared(tmp_path, zoo.minilm_int8(), real.minilm_feeds())]:
        actual, expected = (x.ravel() / np.linalg.norm(x) for x in pair)
        assert actual @ expected >= 0.99


@slow
@pytest.mark.parametrize(
    ("model", "feeds"),
    [
        (zoo.resnet50, real.resnet50_feeds),
        (zoo.ocr_detector, real.ocr_detector_feeds),
        (zoo.ocr_recogniser, real.ocr_recogniser_feeds),
        (zoo.ocr_classifier, real.ocr_classifier_feeds),
        (zoo.magika, lambda: [{"bytes": samples.files(count)} for count in (3, 1)]),
        (zoo.piper, lambda: [*map(speech.piper_feed, speech.PHONEMES)]),
    ],
    ids=["resnet50", "ocr_detector", "ocr_recogniser", "ocr_classifier", "magika", "piper"],
)
def test_with_no_size_declared(tmp_path, model, feeds):
    assert_matches(tmp_path, model(), feeds())


def test_silero_vad_carries_its_state_through_its_branches(tmp_path):
    model, random = zoo.silero_vad(), np.random.default_rng(0)
    with exported(tmp_path, model, "--carry=stateN=state", "--size=input=1..4x288..576") as driver:
        session, on_the_cpu = driver.open(), on_cpu(model)
        for batch, rate, length in [(1, 16000, 576), (3, 8000, 288)]:
            given = first = {"state": np.zeros((2, batch, 128), np.float32)}
            for _ in range(3):
                feed = {"input": random.normal(0, 0.1, (batch, length)).astype(np.float32)}
                feed["sr"] = np.array(rate, np.int64)
                expected = on_the_cpu(feed | given)
                for name, actual in session.like(feed | first, expected).items():
                    assert_near(actual, expected[name], name)
                given, first = {"state": expected["stateN"]}, {}


@slow
def test_whisper(tmp_path):
    features = speech.whisper_features(speech.reference_speech())
    assert_matches(tmp_path / "encoder", zoo.whisper_encoder(), [features])
    audio, prompt = on_cpu(zoo.whisper_encoder())(features), speech.whisper_prompt()
    feeds = [{"input_ids": np.array([prompt[:n]], np.int64), **audio} for n in (1, 4)]
    assert_matches(tmp_path / "decoder", zoo.whisper_decoder(), feeds)


@slow
@pytest.mark.parametrize("model", [zoo.smollm2, zoo.smollm2_int4], ids=["float", "int4"])
def test_smollm2_carries_its_cache(tmp_path, model):
    prompt = [504, 3575, 282, 4649, 314]
    tokens, logits = generation.generate(generation.passing_arrays(on_cpu(model())), prompt)
    with exported(tmp_path, model(), "--carry=present.*=past.*") as driver:
        session = driver.open()
        ours = generation.generate(lambda x: session.run(x, {"logits": np.float32}), prompt)
    assert ours[0] == tokens
    for actual, expected in zip(ours[1], logits, strict=True):
        assert_near(actual, expected, "the logits")
