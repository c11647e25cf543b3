"""The README's classifier, and the examples that take pictures."""

import re
import runpy
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import anygpu
from tests.images.models import EXAMPLES, PHOTO, UPSCALER, assert_within
from tests.models import zoo


def example(name, *arguments):
    runpy.run_path(str(EXAMPLES / name))["main"]([*map(str, arguments)])


@pytest.fixture(autouse=True)
def on_vulkan_in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("ANYGPU_DEVICE", "vulkan")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def resnet():
    path = zoo.downloaded("examples/resnet50.onnx", lambda to: example("export_resnet.py", to))
    shutil.copy(path, "resnet50.onnx")


@pytest.mark.models
def test_the_readme_classifies_a_photo_in_five_lines(resnet, capsys, recwarn):
    readme = (EXAMPLES.parent / "README.md").read_text(encoding="utf-8")
    code = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    assert len([line for line in code.splitlines() if line]) == 5
    shutil.copytree(EXAMPLES, "examples")
    exec(code, names := {})
    assert re.search("tabby|cat", capsys.readouterr().out)
    assert names["session"].report().device.startswith("vulkan")
    assert not [each for each in recwarn if each.category is anygpu.AssumptionWarning]


@pytest.mark.models
def test_classification(resnet, capsys):
    from skimage import data

    Image.fromarray(data.coffee()).save("coffee.jpg")
    example("classify.py", EXAMPLES / "chelsea.png", "coffee.jpg")
    assert re.search(r"(tabby|cat).*\ncoffee.jpg: (espresso|cup)", capsys.readouterr().out)


def upscaled(x):
    return anygpu.Session(UPSCALER, "cpu").run({"image": x})["upscaled"]


@pytest.mark.parametrize(
    ("script", "options", "expected"),
    [
        ("upscale.py", ["--tile", 64], lambda: upscaled(PHOTO)),
        ("chain.py", [], lambda: upscaled(upscaled(PHOTO))),
    ],
    ids=["upscale", "chain"],
)
def test_upscaling(script, options, expected):
    PHOTO.save("small.png")
    example(script, "small.png", "large.png", *options)
    with Image.open("large.png") as large:
        assert_within(1, large, np.clip(expected()[0].transpose(1, 2, 0) * 255, 0, 255))


@pytest.mark.models
def test_ocr(capsys):
    page, lines = Image.new("RGB", (250, 110), "white"), ["Fresh coffee", "Total 42.50"]
    for number, line in enumerate(lines):
        ImageDraw.Draw(page).text((12, 12 + 48 * number), line, "navy", ImageFont.load_default(28))
    page.save("page.png")
    zoo.ocr_recogniser()
    example("ocr.py", "page.png", "--models", zoo.ocr_detector().parent)
    assert capsys.readouterr().out.splitlines() == lines
