"""Small models, and the photo that they are given."""

from pathlib import Path

import numpy as np
import onnx
from PIL import Image

import anygpu

BILINEAR = Image.Resampling.BILINEAR
EXAMPLES = Path(__file__).parents[2] / "examples"
UPSCALER = EXAMPLES / "upscaler.onnx"
with Image.open(EXAMPLES / "chelsea.png") as _cat:
    PHOTO = _cat.convert("RGB").crop((130, 70, 281, 172))  # 151×102
# Noise has the sharpest edges, where filters overshoot the most.
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 90, 3), np.uint8))


def parse(signature, body, **metadata):
    header = '<ir_version: 10, opset_import: ["": 18]>'
    proto = onnx.parser.parse_model(f"{header} test {signature} {{ {body} }}")
    onnx.helper.set_model_props(proto, {f"Image.{key}": value for key, value in metadata.items()})
    return proto


def copier(device, shape="n, 3, h, w", dtype="float", metadata=None, **format):
    """A session whose output is its input. Its range is 0..255 unless something says otherwise."""
    signature = f"({dtype}[{shape}] x) => ({dtype}[{shape}] y)"
    model = parse(signature, "y = Identity(x)", **metadata or {})
    if metadata is None:
        format.setdefault("range", (0, 255))
    return anygpu.Session(model, device, fallback=False, images=anygpu.ImageFormat(**format))


def seen(session, picture):
    """What the model got, as [batch, height, width, channels]."""
    return session.run({"x": picture})["y"].transpose(0, 2, 3, 1)


def assert_within(levels, actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= levels
