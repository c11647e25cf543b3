"""The installed wheel on Windows. `scripts/test.py --windows` runs this under Wine."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import anygpu
from anygpu.backends import cache

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="this is not Windows")

ROOT = Path(__file__).parents[1]
UPSCALER = ROOT / "examples" / "upscaler.onnx"
COLOUR = 200, 100, 50
MAX_PATH = 260
# What Python writes to a file or a pipe on a Russian Windows. It has no × and no box drawing.
LEGACY_CODE_PAGE = "cp1251"


def call(*command, cwd=None, **variables):
    result = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | {"PYTHONIOENCODING": LEGACY_CODE_PAGE} | variables,
        capture_output=True,
        encoding=LEGACY_CODE_PAGE,
        errors="replace",
        timeout=900,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def assert_upscaled(path):
    with Image.open(path) as picture:
        assert picture.size == (40, 24)
        assert picture.getpixel((20, 12)) == pytest.approx(COLOUR, abs=3)


@pytest.mark.parametrize("device", ["vulkan", "slangpy-vulkan"])
def test_it_compiles_runs_and_caches_where_paths_are_long_and_not_ascii(tmp_path, device):
    folder = tmp_path.joinpath(*["Zoë 写真 " + "x" * 50] * 5)
    assert len(str(folder)) > MAX_PATH
    # Unless Windows is set up for long paths, only this spelling reaches them.
    folder = Path(rf"\\?\{folder}")
    folder.mkdir(parents=True)
    model = shutil.copy(UPSCALER, folder / "模型.onnx")
    small, large, moved = folder / "小.png", folder / "大.png", folder / "кэш"
    Image.new("RGB", (20, 12), COLOUR).save(small)

    command = shutil.which("anygpu", path=sysconfig.get_path("scripts"))
    options = ["-o", large, "--device", device, "--no-fallback"]
    result = call(command, "run", model, small, *options, ANYGPU_CACHE_DIR=str(moved))
    assert f"{device}:" in result.stdout
    assert_upscaled(large)
    assert list(moved.glob("verdicts/*")) and "[ERROR]" not in result.stdout + result.stderr
    assert list(moved.glob("shaders/*")) or device != "vulkan"  # SlangPy cannot open such a path
    assert not list(folder.rglob("*.partial")) and not list(moved.rglob("tmp*"))


def test_the_cache_is_local_to_the_machine(monkeypatch):
    """A roaming profile would carry one driver's pipelines to every machine of its user."""
    monkeypatch.delenv("ANYGPU_CACHE_DIR", raising=False)
    assert cache.directory() == Path(os.environ["LOCALAPPDATA"], "anygpu", "Cache")


def test_an_entry_that_another_process_is_reading_stays(tmp_path, monkeypatch):
    """Windows refuses to replace a file that is open."""
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    cache.store("shaders", "key", b"first")
    with (tmp_path / "shaders" / "key").open("rb"):
        cache.store("shaders", "key", b"second")
    assert cache.load("shaders", "key") == b"first"
    assert os.listdir(tmp_path / "shaders") == ["key"]


@pytest.mark.parametrize("device", ["vulkan", "slangpy-vulkan", "d3d12"])
@pytest.mark.parametrize(("precision", "tolerance"), [("model", 1e-4), ("fp16", 1e-2)])
def test_a_model_agrees_with_onnx_runtime(device, precision, tolerance):
    import onnxruntime

    feeds = {"image": np.random.default_rng(0).random((1, 3, 17, 23), np.float32)}
    (expected,) = onnxruntime.InferenceSession(UPSCALER).run(None, feeds)
    session = anygpu.Session(UPSCALER, device=device, precision=precision, fallback=False)
    (result,) = session.run(feeds).values()
    assert session.report().device.startswith(f"{device}:")
    np.testing.assert_allclose(result, expected, atol=tolerance)


@pytest.mark.parametrize("device", ["metal", "d3d12:99"])
def test_a_device_that_windows_lacks_is_named(device):
    with pytest.raises(anygpu.DeviceError, match=re.escape(repr(device))):
        anygpu.Device(device)


def test_tables_and_help_survive_a_legacy_code_page(tmp_path):
    program = """
import sys
from anygpu.cli import app, main

model = ["模型.onnx", "--device", "vulkan", "--size", "image=1x3x8x8"]
helps = [[each.name or each.callback.__name__, "--help"] for each in app.registered_commands]
for sys.argv[1:] in [["--help"], *helps, ["devices"], ["profile", *model]]:
    try:
        main()
    except SystemExit as ending:
        assert not ending.code, sys.argv
"""
    shutil.copy(UPSCALER, tmp_path / "模型.onnx")
    printed = call(sys.executable, "-c", program, cwd=tmp_path, COLUMNS="200").stdout
    assert all(word in printed for word in ("Usage", "vulkan:0", "product"))


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy whose .venv borrows this Python's packages, so that pip needs no index.

    It has the provider's library already, since Wine 8 cannot run the compiler that builds it.
    """
    folder = tmp_path_factory.mktemp("checkout") / "Zoë 写真"
    for name in ("src", "scripts", "examples", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("README.md", "LICENSE", "hatch_build.py"):
        shutil.copy(ROOT / name, folder)
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    project = re.sub(r"(?ms)^test = \[.*?^\]", 'test = ["pytest"]', project)
    (folder / "pyproject.toml").write_text(project, encoding="utf-8")

    venv.create(folder / ".venv")
    lent = folder / ".venv" / "Lib" / "site-packages" / "~borrowed.pth"  # read after pip's own
    lent.write_text(sysconfig.get_path("purelib"), encoding="utf-8")
    return folder


def script(checkout, name, *arguments):
    # To pip, 0 is what switches the isolation off.
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    return call(sys.executable, f"scripts/{name}.py", *arguments, cwd=checkout, **offline)


def test_the_readmes_demo(checkout):
    Image.new("RGB", (20, 12), COLOUR).save(checkout / "小.png")
    script(checkout, "demo", "小.png")
    assert_upscaled(checkout / "upscaled.png")
    assert "upscale a photo" in script(checkout, "demo", "--help").stdout


def test_the_readmes_tests(checkout):
    (checkout / "tests" / "test_here.py").write_text(
        "import pathlib, anygpu\n"
        "def test_it(device):\n"
        "    assert pathlib.Path.cwd() / 'src' in pathlib.Path(anygpu.__file__).parents\n"
        "    assert device.tensor([1, 2]).numpy().tolist() == [1, 2]\n"
    )
    assert "1 passed" in script(checkout, "test", "tests/test_here.py").stdout
