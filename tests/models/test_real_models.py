"""Published models with their trained weights. Sizes are small, to suit a software driver."""

import numpy as np
import onnx
import onnxruntime
import pytest

import anygpu
from tests import masks, tested
from tests.models import samples, zoo
from tests.models.matching import PRECISIONS, assert_matches, compared_outputs

pytestmark = pytest.mark.models
each_precision = pytest.mark.parametrize("precision", PRECISIONS)
# A software driver takes minutes to compile a large CNN's cooperative-matrix kernels.
slowly_in_fp16 = pytest.mark.parametrize(
    "precision", ["model", pytest.param("fp16", marks=pytest.mark.slow)]
)


def minilm_feeds():
    return [samples.sentences(zoo.minilm_tokenizer(), count) for count in (3, 1, 2)]


def resnet50_feeds():
    sizes = [(1, 96, 96), (2, 64, 64), (1, 75, 101)]
    return [{"pixel_values": samples.photos(*size)} for size in sizes]


def ocr_detector_feeds():
    return [{"x": samples.page(*size)} for size in [(96, 160), (64, 128), (128, 160)]]


def ocr_recogniser_feeds():
    return [{"x": samples.lines(*size)} for size in [(1, 160), (2, 184), (1, 131)]]


def ocr_classifier_feeds():
    return [{"x": samples.lines_either_way_up(*size)} for size in [(2, 192), (1, 192), (3, 150)]]


@each_precision
def test_minilm(precision):
    assert_matches(zoo.minilm(), minilm_feeds(), precision)


@pytest.mark.skipif(not tested.is_native(), reason="the same shaders have run on Vulkan")
def test_minilm_needs_no_int64():
    device, (feeds, *_) = masks.opened("floor"), minilm_feeds()
    ours = anygpu.Session(zoo.minilm(), device, fallback=False).run(feeds)
    for name, right in anygpu.Session(zoo.minilm(), "cpu").run(feeds).items():
        np.testing.assert_allclose(ours[name], right, atol=1e-4)


def test_int8_minilm():
    # One value rounding the other way moves all that follow, so compare directions.
    for label, *states in compared_outputs(zoo.minilm_int8(), minilm_feeds(), "model"):
        actual, expected = (each.ravel() / np.linalg.norm(each) for each in states)
        assert actual @ expected >= 0.99, label


@each_precision
def test_fused_minilm(precision):
    operators = {node.op_type for node in onnx.load(zoo.minilm_fused()).graph.node}
    assert {"Attention", "SkipLayerNormalization"} <= operators
    assert_matches(zoo.minilm_fused(), minilm_feeds(), precision)


@pytest.mark.parametrize("size", ["small", pytest.param("base", marks=pytest.mark.slow)])
def test_flan_t5_in_float16(size):
    """Its residual stream passes 65,504, so that plain float16 gives only NaN."""
    question = np.array([[13959, 1566, 12, 2968, 10, *[37, 629, 19, 1627, 5] * 7, 1, 0]])
    feeds = {"input_ids": question, "attention_mask": (question > 0).astype(np.int64)}
    feeds["decoder_input_ids"] = np.array([[0, 644, 4598, 229, 19250]])
    (expected,) = onnxruntime.InferenceSession(zoo.flan_t5(size)).run(None, feeds)
    session = anygpu.Session(zoo.flan_t5_float16(size), tested.name(), fallback=False)
    error = np.linalg.norm(session.run(feeds)["logits"] - expected) / np.linalg.norm(expected)
    assert error < 0.003


@each_precision
def test_magika(precision):
    assert_matches(zoo.magika(), [{"bytes": samples.files(count)} for count in (3, 1)], precision)


@slowly_in_fp16
def test_resnet50(precision):
    assert_matches(zoo.resnet50(), resnet50_feeds(), precision)


def test_ocr_detector():
    assert_matches(zoo.ocr_detector(), ocr_detector_feeds(), "model")


@pytest.mark.slow
def test_ocr_detector_finds_the_same_text_in_fp16():
    # Its steep sigmoid magnifies rounding at the edges of the text, so compare masks.
    threshold = 0.3
    for label, *maps in compared_outputs(zoo.ocr_detector(), ocr_detector_feeds(), "fp16"):
        actual, expected = (probability > threshold for probability in maps)
        assert expected.mean() > 0.05, f"{label}: the reference found too little text"
        assert (actual & expected).sum() / (actual | expected).sum() >= 0.98, label


@slowly_in_fp16
def test_ocr_recogniser(precision):
    assert_matches(zoo.ocr_recogniser(), ocr_recogniser_feeds(), precision)


@slowly_in_fp16
def test_ocr_classifier(precision):
    assert_matches(zoo.ocr_classifier(), ocr_classifier_feeds(), precision)
