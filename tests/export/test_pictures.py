"""Exported conversions of pictures give what a session's do."""

import numpy as np
import pytest
from PIL import Image

import anygpu
from tests.export import small
from tests.export.driving import Driver, built, export

SIZES = [(37, 53), (200, 91), (16, 24), (5, 3), (1, 1), (17, 24), (64, 64)]
CASES = {
    "stretch": ("1, 3, 16, 24", {"mean": (0.4, 0.5, 0.6), "std": 0.25, "channels": "bgr"}),
    "crop": ("1, 3, 16, 24", {"fit": "crop"}),
    "letterbox": ("1, 16, 24, 3", {"fit": "letterbox"}),
    "grey_lines": ("n, 1, 12, w", {"multiple": 4}),
    "multiples": ("1, 4, h, w", {"multiple": 8, "fit": "crop"}),
    "bars": ("1, 3, h, w", {"multiple": 8, "fit": "letterbox"}),
    "as_it_is": ("n, 3, h, w", {}),
}


def photo(height, width):
    return np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("pictures")
    for name, (shape, format) in CASES.items():
        model = small.saved(path, name, f"(float[{shape}] x) => (float[{shape}] y) {{y = Neg(x)}}")
        options = (f"--{k}={','.join(map(str, np.ravel(x)))}" for k, x in format.items())
        export(path, model, "--picture=x=rgb8", "--profile=addresses", *options)
    same = small.saved(path, "same", "(float[1, 3, h, w] x) => (float[1, 3, h, w] y) {y = Abs(x)}")
    pictures = "--picture=x=bgra8", "--picture=y=rgba8"
    return built(export(path, same, *pictures, "--profile=float16", "--precision=fp16"))


@pytest.mark.filterwarnings("ignore::anygpu.AssumptionWarning")
@pytest.mark.parametrize("name", CASES)
def test_an_input(folder, name):
    theirs = anygpu.Session(
        folder / f"{name}.onnx", "vulkan", images=anygpu.ImageFormat(**CASES[name][1])
    )
    with Driver(folder) as driver:
        session = driver.open(name)
        for pixels in (photo(*size) for size in SIZES):
            expected = -theirs.preprocess({"x": Image.fromarray(pixels)})["x"]
            actual = session.run({"x": pixels}, {"y": np.float32})["y"]
            np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)


def test_an_output(folder):
    bgr = photo(9, 14)
    with Driver(folder) as driver:
        pixels = driver.open("same").run({"x": np.dstack([bgr, bgr[..., 0]])}, {"y": np.uint8})["y"]
    np.testing.assert_array_equal(pixels, np.dstack([bgr[..., ::-1], np.full((9, 14), 255)]))
