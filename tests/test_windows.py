"""The command on Windows, from a cold start. `scripts/test.py --windows` runs this under Wine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="this is not Windows")


def test_it_compiles_runs_and_caches_where_no_path_is_ascii(tmp_path):
    folder = tmp_path / "Zoë 写真"
    folder.mkdir()
    model = shutil.copy(Path(__file__).parents[1] / "examples/upscaler.onnx", folder / "模型.onnx")
    small, large, cache = folder / "小.png", folder / "大.png", folder / "кэш"
    Image.new("RGB", (20, 12), (200, 100, 50)).save(small)

    options = ["-o", large, "--device", "vulkan", "--no-fallback"]
    result = subprocess.run(
        [sys.executable, "-m", "anygpu", "run", model, small, *options],
        env=os.environ | {"ANYGPU_CACHE_DIR": str(cache)},
        capture_output=True,
        timeout=300,
    )
    assert result.returncode == 0 and b"vulkan:" in result.stdout, result.stderr
    with Image.open(large) as picture:
        assert picture.size == (40, 24)
        assert picture.getpixel((20, 12)) == pytest.approx((200, 100, 50), abs=3)
    assert list(cache.glob("shaders/*"))
    assert not list(folder.rglob("*.partial")) and not list(cache.rglob("tmp*"))
