"""`anygpu run` on folders, and with labels."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

COLOURS = {"a.PNG": "red", "b.webp": "lime", "café 猫.Jpeg": "blue"}
LABELS = ["rouge", "vert, pâle", "青"]


@pytest.fixture(autouse=True)
def photos(cli):
    Path("photos").mkdir()
    for size, (name, colour) in enumerate(COLOURS.items(), 5):
        Image.new("RGB", (size, 9), colour).save(Path("photos", name), quality=100, lossless=True)


@pytest.fixture
def classifier(model):
    """Its logits are 8 times the mean of each channel."""
    body = "m = GlobalAveragePool(x) k = Constant <value_float = 8.0> () y = Mul(m, k)"
    metadata = {"Image.NominalPixelRange": "Normalized_0_1"}
    return model("(float[1, 3, 4, 4] x) => (float[1, 3, 1, 1] y)", body, metadata)


@pytest.fixture
def inverter(model):
    return model("(float[n, 3, h, w] x) => (float[n, 3, h, w] y)", "y = Neg(x)")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("l.txt", "\n".join(LABELS).encode()),
        ("l.txt", ("\r\n".join(LABELS) + "\r\n\r\n").encode("utf-8-sig")),
        ("l.txt", "\r".join(LABELS).encode()),
        ("l.txt", " \r\n".join(LABELS).encode("utf-16")),
        ("l.JSON", json.dumps(LABELS).encode("utf-8-sig")),
        ("config.json", json.dumps({"id2label": dict(enumerate(LABELS))}).encode()),
    ],
)
def test_labels_as_people_save_them(run, classifier, name, content):
    Path(name).write_bytes(content)
    lines = run(classifier, "photos/a.PNG", "--labels", name, "--top", 3).out.splitlines()
    assert lines[:3] == [" 99.9%  rouge", "  0.0%  vert, pâle", "  0.0%  青"]


def test_labels_keep_their_spaces_and_joiners_but_no_escapes(run, classifier):
    labels = ["a\xa0b\u3000c", "\u0645\u06cc\u200c\u0631", "\x1b[31m"]
    Path("l.txt").write_text("\n".join(labels), encoding="utf-8")
    lines = run(classifier, "photos/a.PNG", "--labels", "l.txt").out.splitlines()
    assert [line[8:] for line in lines[:3]] == [*labels[:2], "\\x1b[31m"]


def test_a_class_for_each_row_is_not_taken_for_scores(run, refused, model):
    body = "best = ArgMax <axis = 1, keepdims = 0> (x) y = Identity(x)"
    name = model("(float[n, 2] x) => (int64[n] best, float[n, 2] y)", body)
    Path("l.txt").write_text("a\nb")
    np.save("x.npy", np.float32([[0.75, 0.25], [0.125, 0.875]]))
    lines = run(name, "x.npy", "--labels", "l.txt", "--top", 1).out.splitlines()
    assert lines[:4] == ["Row 0", " 75.0%  a", "Row 1", " 87.5%  b"]

    np.save("x.npy", np.float32([[np.nan, 1]]))
    assert "not finite" in refused(name, "x.npy", "--labels", "l.txt")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_left_out_and_a_log_gets_no_progress_bar(run, inverter):
    os.mkfifo("photos/pipe.png")
    result = run(inverter, "photos", "-o", "out", "--range", "-1..1")
    assert result.err == "note: leaving out 1 folders or other files, such as pipe.png\n"


def test_an_unreadable_file_loses_no_other_result(cli, classifier):
    Path("labels.txt").write_text("\n".join(LABELS), encoding="utf-8")
    Path("photos/aa.jpg").write_bytes(Path("photos/café 猫.Jpeg").read_bytes()[:200])
    Path("photos/notes.txt").touch()
    Path("photos/._a.PNG").touch()
    arguments = "--labels", "labels.txt", "--top", 1, "-o", "scores", "--device", "vulkan"
    result = cli("run", classifier, "photos", *arguments)

    assert result.status == 1
    [error] = [line for line in result.err.splitlines() if line.startswith("error")]
    assert "aa.jpg" in error and "notes.txt" in result.err
    lines = result.out.splitlines()
    assert lines[:6:2] == list(COLOURS) and [line[8:] for line in lines[1:6:2]] == LABELS
    assert "3 of 4 files" in lines[6]
    assert np.load("scores/b.npy").argmax() == 1 and len(list(Path("scores").iterdir())) == 3


def test_pictures_whose_names_would_meet_are_all_kept(run, inverter):
    Image.new("RGB", (2, 2), "black").save("photos/A.bmp")
    run(inverter, "photos", "-o", "out/inverted", "--range", "-1..1")
    colours = {}
    for path in Path("out/inverted").iterdir():
        with Image.open(path) as image:
            colours[path.name] = image.getpixel((0, 0))
    assert colours.pop("café 猫.png") == pytest.approx((255, 255, 0), abs=2)
    assert colours == {"A.bmp.png": (255,) * 3, "a.PNG.png": (0, 255, 255), "b.png": (255, 0, 255)}


def test_the_options_for_pictures(run, inverter):
    options = "--mean 0.5 --std 0.5,0.25,0.125 --channels bgr --resize 10x9 --fit letterbox"
    run(inverter, "photos", "-o", "out", "--format", "npy", *options.split())
    y = np.load("out/a.npy")
    assert y.shape == (1, 3, 9, 10)
    np.testing.assert_allclose(y[0, :, 0, [0, 5]], [[1, 2, 4], [1, 2, -4]], atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("photos -o photos", "could overwrite its inputs"),
        ("photos -o photos/new/..", "could overwrite its inputs"),
        ("photos -o model.onnx", "must be one too"),
        ("photos --labels comma.json", "comma.json is not JSON: "),
        ("photos -o out --format txt", "--format must be"),
        ("empty -o out", "has no pictures"),
        ("photos/a.PNG --labels two.txt", "there are 2 labels, but no output has that many"),
        ("photos --labels latin.txt", "line 2 of latin.txt is not Unicode"),
        ("photos --labels word.json", "has no list of labels"),
        ("photos --labels comma.json", "comma.json is not JSON: "),
        ("photos -o out --format ico", "--format must be"),
        ("photos --labels absent.txt", "cannot read absent.txt"),
        ("photos -o out --std 1,x", "--std must be like"),
    ],
)
def test_mistakes(refused, classifier, arguments, message):
    Path("empty").mkdir()
    Path("word.json").write_text('"abc"')
    Path("comma.json").write_text('["a", "b", "c",]')
    Path("two.txt").write_text("a\nb\n")
    Path("latin.txt").write_bytes("a\né\nc".encode("latin-1"))
    assert message in refused(classifier, *arguments.split())


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("victim", ["photos/a.PNG", "model.onnx", "labels.txt", "weights"])
def test_no_result_overwrites_any_file_that_is_read(refused, classifier, link, victim):
    proto = onnx.load(classifier)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(999), "w"))
    onnx.save(proto, classifier, save_as_external_data=True, location="weights")
    Path("labels.txt").write_text("a\nb\nc")
    Path("out").mkdir()
    link(Path(victim).absolute(), "out/b.npy")
    if not os.path.lexists("out/b.npy"):
        pytest.skip("Wine only pretends to make symbolic links")
    for source, output in (("photos", "out"), ("photos/a.PNG", "out/b.npy")):
        message = refused(classifier, source, "--labels", "labels.txt", "-o", output)
        assert "would overwrite the input" in message
