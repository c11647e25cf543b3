"""The upscaler that the project ships."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import anygpu

EXAMPLES = Path(__file__).parent.parent / "examples"
MODEL = EXAMPLES / "upscaler.onnx"


def psnr(image, reference):
    error = np.asarray(image, np.float64) - np.asarray(reference, np.float64)
    return 10 * np.log10(255**2 / np.mean(error**2))


@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_beats_bicubic_on_a_photo_it_was_not_trained_on(precision):
    with Image.open(EXAMPLES / "chelsea.png") as file:
        photo = file.convert("RGB")
    small = photo.resize((photo.width // 2, photo.height // 2), Image.Resampling.BICUBIC)
    image = np.asarray(small, np.float32).transpose(2, 0, 1)[None] / 255

    session = anygpu.Session(MODEL, device="vulkan", precision=precision, fallback=False)
    upscaled = session.run({"image": image})["upscaled"]

    ours = (upscaled[0].transpose(1, 2, 0).clip(0, 1) * 255).round()
    bicubic = small.resize(photo.size, Image.Resampling.BICUBIC)
    assert psnr(ours, photo) > psnr(bicubic, photo) + 1
    assert session.report().device.startswith("vulkan")


def test_takes_any_batch_and_size():
    session = anygpu.Session(MODEL, device="vulkan", fallback=False)
    for batch, height, width in [(1, 1, 1), (3, 7, 13)]:
        grey = np.full((batch, 3, height, width), 0.5, np.float32)
        upscaled = session.run({"image": grey})["upscaled"]
        assert upscaled.shape == (batch, 3, 2 * height, 2 * width)
        np.testing.assert_allclose(upscaled, 0.5, atol=0.05)


def test_is_small_and_describes_itself():
    model = onnx.load(MODEL)
    assert sum(np.prod(weights.dims) for weights in model.graph.initializer) < 21_000
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert metadata["Image.NominalPixelRange"] == "Normalized_0_1"
    assert b".py" not in MODEL.read_bytes(), "the exporter left a stack trace in the model"
