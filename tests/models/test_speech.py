"""Piper speaks, Silero VAD finds the speech, and Whisper transcribes it."""

import functools
import json

import numpy as np
import pytest

from tests.models import zoo
from tests.models.matching import assert_matches, assert_near, on_cpu, on_gpu

pytestmark = pytest.mark.models

# As eSpeak NG spells them, which is what the voice was trained on.
PHONEMES = {
    "The cat is sleeping.": "ðə kˈæt ɪz slˈiːpɪŋ.",  # noqa: RUF001
    "Hello!": "həlˈəʊ!",  # noqa: RUF001
}
SENTENCE = "The cat is sleeping."
RATE = 16_000
WITHOUT_NOISE = (0, 1, 0)


@functools.cache
def voice():
    return json.loads(zoo.piper_settings().read_text(encoding="utf-8"))


def piper_feed(text, scales=WITHOUT_NOISE):
    symbols = "_".join(f"^{PHONEMES[text]}$")
    ids = [number for symbol in symbols for number in voice()["phoneme_id_map"][symbol]]
    return {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array(scales, np.float32),
    }


def speak(runner, text):
    from scipy.signal import resample_poly

    wave = runner(zoo.piper())(piper_feed(text))["output"].ravel()
    return resample_poly(wave, RATE, voice()["audio"]["sample_rate"]).astype(np.float32)


@functools.cache
def reference_speech():
    return speak(on_cpu, SENTENCE)


def whisper_features(wave):
    from transformers import WhisperFeatureExtractor

    return dict(WhisperFeatureExtractor()(wave, sampling_rate=RATE, return_tensors="np"))


@functools.cache
def whisper_tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(zoo.whisper_tokenizer()))


def whisper_prompt():
    names = "startoftranscript", "en", "transcribe", "notimestamps"
    return [whisper_tokenizer().token_to_id(f"<|{name}|>") for name in names]


def transcribe(runner, wave):
    audio, decode = (
        runner(zoo.whisper_encoder())(whisper_features(wave)),
        runner(zoo.whisper_decoder()),
    )
    tokens, end = whisper_prompt(), whisper_tokenizer().token_to_id("<|endoftext|>")
    while tokens[-1] != end and len(tokens) < 20:
        logits = decode({"input_ids": np.array([tokens], np.int64), **audio})["logits"]
        tokens.append(int(logits.argmax()))
    return whisper_tokenizer().decode(tokens).strip()


def speech_probabilities(runner, wave, rate):
    """A stream of chunks, each with the end of the one before, and the state carried along."""
    run, chunk, overlap = runner(zoo.silero_vad()), rate // 1000 * 32, rate // 1000 * 4
    state, probabilities = np.zeros((2, 1, 128), np.float32), []
    for start in range(0, len(wave) - chunk - overlap, chunk):
        samples = wave[None, start : start + overlap + chunk]
        outputs = run({"input": samples, "state": state, "sr": np.array(rate, np.int64)})
        state = outputs["stateN"]
        probabilities.append(outputs["output"].item())
    return np.array(probabilities), state


@pytest.mark.parametrize("rate", [RATE, RATE // 2])
def test_silero_vad(rate):
    wave = np.pad(reference_speech(), (RATE // 4, 0))[:: RATE // rate].copy()
    probabilities, state = speech_probabilities(on_gpu, wave, rate)
    expected, expected_state = speech_probabilities(on_cpu, wave, rate)
    assert_near(probabilities, expected, "the probabilities")
    assert_near(state, expected_state, "the last state")
    assert probabilities[:5].max() < 0.1 and probabilities.max() > 0.9


@pytest.mark.slow
def test_piper():
    assert_matches(zoo.piper(), [piper_feed(text) for text in PHONEMES], "model")


@pytest.mark.slow
def test_whisper_encoder():
    assert_matches(zoo.whisper_encoder(), [whisper_features(reference_speech())], "model")


@pytest.mark.slow
def test_whisper_decoder():
    audio = on_cpu(zoo.whisper_encoder())(whisper_features(reference_speech()))
    prompts = [np.array([whisper_prompt()[:count]], np.int64) for count in (4, 1)]
    assert_matches(zoo.whisper_decoder(), [{"input_ids": x, **audio} for x in prompts], "model")


@pytest.mark.slow
def test_whisper_transcribes_what_piper_speaks():
    assert transcribe(on_gpu, speak(on_gpu, SENTENCE)).lower() == SENTENCE.lower()
