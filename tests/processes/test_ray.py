"""examples/ray_batch.py, on a Ray of its own."""

import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
import pytest
from PIL import Image

from tests import tested
from tests.images.models import EXAMPLES, parse
from tests.processes import programs

COLOURS = ["red", "lime", "blue"]
# Each of Ray's Python processes imports it. It notes who has compiled, and refuses other hosts.
SITECUSTOMIZE = """
import os, sys

def note(name, what):
    with open(os.path.join(os.path.dirname(__file__), name), "a") as file:
        print(what, file=file)

def audit(event, arguments):
    if event == "open" and str(arguments[0]).endswith("access.slang"):
        note("compilers", os.path.basename(sys.argv[0]))
    elif event == "socket.getaddrinfo":
        check(arguments[0])
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        check(arguments[1][0])

def check(host):
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        note("hosts", host)
        raise OSError("only this machine may be reached")

sys.addaudithook(audit)
"""


@pytest.fixture
def model(tmp_path):
    """It names the strongest of a picture's channels."""
    proto = parse(
        "(float[n, 3, 16, 16] pixels) => (float[n, 3] logits)",
        "means = GlobalAveragePool(pixels)  logits = Flatten(means)",
    )
    onnx.helper.set_model_props(proto, {"labels": "\n".join(COLOURS)})
    onnx.save(proto, path := tmp_path / "colours.onnx")
    return path


@pytest.mark.skipif(
    sys.platform == "win32" and sys.version_info >= (3, 13), reason="the extra has no Ray there"
)
def test_a_folder_is_classified_and_its_bad_files_are_reported(tmp_path, model):
    (photos := tmp_path / "photos/deeper").mkdir(parents=True)
    expected = {}
    for number in range(9):
        colour, name = COLOURS[number % 3], f"{number}.{['png', 'JPG'][number % 2]}"
        Image.new("RGB", (20 + 7 * number, 70 - 5 * number), colour).save(photos / name)
        expected[name] = colour
    whole = (EXAMPLES / "chelsea.png").read_bytes()
    bad = {"2b.png": whole[: len(whole) // 2], "5b.jpg": b"text", "7b.png": b""}
    for name, data in {**bad, "notes.txt": b"no photo"}.items():
        (photos / name).write_bytes(data)
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)

    options = ["--model", model, "--device", tested.name(), "--batch", "4", "--workers", "2"]
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as short:  # for the paths of Ray's sockets
        ended = subprocess.run(
            [sys.executable, EXAMPLES / "ray_batch.py", "photos", *options],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": paths, "RAY_TMPDIR": short},
            capture_output=True,
            text=True,
            timeout=programs.PATIENCE,
        )
    assert "9 of 12 files are classified" in ended.stdout and ended.returncode == 1, ended.stderr
    with (tmp_path / "labels.csv").open(encoding="utf-8") as file:
        rows = {Path(row["path"]).name: row for row in csv.DictReader(file)}
    assert {name: row["label"] for name, row in rows.items()} == expected | dict.fromkeys(bad, "")
    assert all(float(rows[name]["probability"]) > 0.9 for name in expected)
    assert "truncated" in rows["2b.png"]["error"]
    assert all(f"{name}: {rows[name]['error']}" in ended.stderr for name in bad)
    assert "default_worker.py" in (tmp_path / "compilers").read_text()
    assert not (tmp_path / "hosts").exists(), (tmp_path / "hosts").read_text()
