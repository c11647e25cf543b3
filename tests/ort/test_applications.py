"""Real applications, unmodified, give the same answers under `anygpu exec` as on the CPU."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.ort.launching import EXEC, python, reported

pytestmark = pytest.mark.models

ROOT = Path(__file__).parents[2]
LINES = ["The harbour opens at nine", "Tickets cost 42 euros"]

READ = """
import json, sys
from rapidocr import RapidOCR

settings = {"Global.log_level": "warning", "Det.limit_side_len": 96} | json.loads(sys.argv[1])
page = RapidOCR(params=settings)("page.png")
print(json.dumps({"texts": page.txts, "scores": page.scores, "boxes": page.boxes.tolist()}))
"""

# RapidOCR asks for DirectML only where `platform` tells of a recent Windows.
AS_ON_WINDOWS = """
import onnxruntime, platform, rapidocr.main
platform.system, platform.version = lambda: "Windows", lambda: "10.0.22631"
"""

IDENTIFY = """
import json, sys
from magika import Magika

found = Magika().identify_paths(sys.argv[1:])
print(json.dumps([[x.output.label, x.dl.label, x.score] for x in found]))
"""


def answer(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("desk")
    page = Image.new("RGB", (320, 96), "white")
    for number, line in enumerate(LINES):
        place = (12, 12 + 42 * number)
        ImageDraw.Draw(page).text(place, line, "black", ImageFont.load_default(22))
    page.save(folder / "page.png")
    (folder / "read.py").write_text(READ)
    (folder / "read_on_windows.py").write_text(AS_ON_WINDOWS + READ)
    (folder / "identify.py").write_text(IDENTIFY)
    return folder


@pytest.fixture(scope="module")
def read_by_cpu(desk):
    return answer(python("read.py", "{}", cwd=desk))


@pytest.mark.parametrize(
    "command",
    [
        ("--all", "read.py", "{}"),
        ("read_on_windows.py", '{"EngineConfig.onnxruntime.use_dml": true}'),
    ],
    ids=["cpu", "directml"],
)
def test_rapidocr_reads_a_page(desk, read_by_cpu, command):
    result = python(*EXEC, "--report", *command, cwd=desk)
    page = answer(result)
    assert page["texts"] == read_by_cpu["texts"] == LINES
    np.testing.assert_allclose(page["scores"], read_by_cpu["scores"], atol=1e-3)
    np.testing.assert_allclose(page["boxes"], read_by_cpu["boxes"], atol=1)
    sessions, dispatches = reported(result)
    assert sessions == 3 and dispatches > 100  # it detects, turns and recognises
    assert len(result.stderr.splitlines()) == 1  # no warning, and no node left to the CPU


def test_magika_identifies_files(desk):
    files = [ROOT / "pyproject.toml", ROOT / "docs/reference/cli.md", __file__, desk / "page.png"]
    expected = answer(python("identify.py", *files, cwd=desk))
    result = python(*EXEC, "--all", "--report", "identify.py", *files, cwd=desk)
    found = answer(result)
    assert [x[0] for x in found] == ["toml", "markdown", "python", "png"]
    assert [x[:2] for x in found] == [x[:2] for x in expected]
    np.testing.assert_allclose([x[2] for x in found], [x[2] for x in expected], atol=1e-3)
    sessions, dispatches = reported(result)
    assert sessions == 1 and dispatches > 5
    assert len(result.stderr.splitlines()) == 1
