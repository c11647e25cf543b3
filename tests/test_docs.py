"""The documentation's links lead somewhere, its commands parse, and its Python runs.

A block that is fenced as `py`, and not as `python`, is only shown.
"""

import re
import shlex
import shutil
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer
from markdown_it import MarkdownIt
from PIL import Image

import anygpu
from anygpu.cli import app
from tests import tested
from tests.docs import ROOT, blocks_of, run_page
from tests.language import folders

DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "examples/README.md", *DOCS]
RUN_ELSEWHERE = {
    *("adding-a-kernel.md", "adding-an-operator.md", "custom-kernels.md", "graphics.md"),
    *("low-level-api.md", "pytorch.md"),
}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda x: x.relative_to(ROOT).as_posix())


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links_of(page):
    inline = (child for token in tokens_of(page) for child in token.children or ())
    return [link for x in inline if (link := x.attrs.get("href") or x.attrs.get("src"))]


def anchors_of(page):
    tokens = tokens_of(page)
    headings = (tokens[i + 1].content for i, x in enumerate(tokens) if x.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links(page):
    for link in links_of(page):
        if "://" not in link:
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), link
            assert not anchor or anchor in anchors_of(target), link


@each_page
def test_commands_have_the_options_that_are_shown(page):
    commands = typer.main.get_command(app).commands
    for line in "".join(blocks_of(page, "sh")).replace("\\\n", "").splitlines():
        program, *words = shlex.split(line, comments=True) or [""]
        if program == "anygpu":
            commands[words[0]].make_context(words[0], words[1:])


def parsed(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> model {graph}')


def unary(x, y, shape="n"):
    return parsed(f"(float[{shape}] {x}) => (float[{shape}] {y}) {{ {y} = Neg({x}) }}")


ROW = np.ones(4, np.float32)


def for_sessions():
    stylise = """(float[4] style, float[4] content) => (float[4] stylised) {
        stylised = Add(style, content) }"""
    decode = """(float16[1, 3, n, 64] input_ids, float16[1, 3, m, 64] "past.0.key",
        float16[1, 3, m, 64] "past.0.value")
        => (float16[1, 3, k, 64] "present.0.key", float16[1, 3, k, 64] "present.0.value") {
        "present.0.key" = Concat<axis = 2>("past.0.key", input_ids)
        "present.0.value" = Concat<axis = 2>("past.0.value", input_ids) }"""
    styliser, tokens = anygpu.Session(parsed(stylise)), np.ones((1, 3, 5, 64), np.float16)
    return {
        "Session(model": {"model": unary("pixel_values", "logits"), "array": ROW},
        "first.run": {
            "first": anygpu.Session(unary("image", "features")),
            "second": anygpu.Session(unary("features", "logits")),
            "photo": ROW,
        },
        "session.bind": {
            "session": styliser,
            "style": ROW,
            "frames": [ROW, ROW],
            "target": styliser.device.empty((4,)),
        },
        "anygpu.State": {
            "session": anygpu.Session(parsed(decode)),
            "prompt": tokens,
            "token": tokens[:, :, :1],
        },
    }


def for_images():
    detect = """(float[1, 3, 32, 32] images) => (float[1, 4] boxes) {
        boxes = Constant<value = float[1, 4] {4, 8, 12, 16}>() }"""
    onnx.save(parsed(detect), "detector.onnx")
    for name in ("street.jpg", "small.png"):
        Image.new("RGB", (24, 16)).save(name)
    return {
        "small.png": {"session": anygpu.Session("examples/upscaler.onnx")},
        "VideoFrame": {"buffer": bytes(2048 * 1620)},
    }


def for_onnxruntime():
    import onnxruntime

    decode = """(float[1] token, float[n] past) => (float[1] logits, float[m] present) {
        logits = Neg(token) present = Concat<axis = 0>(past, token) }"""
    onnx.save(parsed(decode), "model.onnx")
    return {"io_binding": {"token": ROW[:1], "past": onnxruntime.OrtValue.ortvalue_from_numpy(ROW)}}


def for_classical_models():
    import skl2onnx
    from sklearn import datasets, ensemble

    iris = datasets.load_iris()
    rows, labels = iris.data.astype(np.float32), iris.target_names[iris.target]
    forest = ensemble.RandomForestClassifier(5, random_state=0).fit(rows, labels)
    return {"to_onnx": {"skl2onnx": skl2onnx, "forest": forest, "rows": rows}}


def for_language_models():
    shutil.copytree(folders.tiny("llama"), "smollm2")
    return {}


def for_operators():
    return {"backend.prepare": {"model": unary("x", "y"), "array": ROW}}


def for_shipping():
    upscaler, photo = anygpu.Session("examples/upscaler.onnx"), Image.new("RGB", (24, 16))
    names = {"session": upscaler, "photo": photo, "show": print, "threading": threading}
    return {"prepare_async": names}


def for_tuning():
    return {"profile": {"session": anygpu.Session(unary("x", "y")), "inputs": {"x": ROW}}}


# What a page's fragments take for granted, by a phrase in the first block that needs it.
STAND_INS = {
    "classical-models.md": for_classical_models,
    "images.md": for_images,
    "language-models.md": for_language_models,
    "onnxruntime.md": for_onnxruntime,
    "operators.md": for_operators,
    "sessions.md": for_sessions,
    "shipping.md": for_shipping,
    "tuning.md": for_tuning,
}


@pytest.mark.parametrize(
    "page", [x.name for x in DOCS if x.name not in RUN_ELSEWHERE and blocks_of(x, "python")]
)
def test_the_code(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANYGPU_DEVICE", tested.name())
    shutil.copytree(ROOT / "examples", Path("examples"))
    run_page(page, STAND_INS.get(page, dict)(), anygpu=anygpu, np=np)
