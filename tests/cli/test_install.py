"""`anygpu run` works when installed outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from PIL import Image

from tests.ort import hosting
from tests.ort.test_hosts import check as check_host

ROOT = Path(__file__).parents[2]


def call(*command, cwd=None):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module", autouse=True)
def can_build(tmp_path_factory):
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("this is not a git checkout")
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--retries=0", "--timeout=15"]
    folder = tmp_path_factory.mktemp("download")
    result = subprocess.run([*download, "hatchling"], cwd=folder, capture_output=True, text=True)
    if "No matching distribution" in result.stderr:
        pytest.skip("no package index offers the build backend")


def install_and_upscale(requirement, folder):
    environment = folder / "environment"
    venv.create(environment, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", {"base": environment, "platbase": environment})
    # This lends it our dependencies. Python reads no .pth files in the folders that one lists,
    # so an editable install of the checkout stays out of sight.
    Path(paths["purelib"], "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    python = shutil.which("python", path=paths["scripts"])
    call(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", requirement, cwd=folder)

    location = call(python, "-c", "import anygpu; print(anygpu.__file__)", cwd=folder)
    assert Path(location.strip()).resolve().is_relative_to(environment.resolve())

    shutil.copy(ROOT / "examples" / "upscaler.onnx", folder)
    Image.new("RGB", (20, 12), (200, 100, 50)).save(folder / "small.png")
    command = shutil.which("anygpu", path=paths["scripts"])
    arguments = ["upscaler.onnx", "small.png", "-o", "large.png", "--device", "vulkan"]
    assert "vulkan:" in call(command, "run", *arguments, "--no-fallback", cwd=folder)
    with Image.open(folder / "large.png") as large:
        assert large.size == (40, 24)
        assert large.getpixel((20, 12)) == pytest.approx((200, 100, 50), abs=3)
    assert "vulkan:" in call(python, "-m", "anygpu", "devices", cwd=folder)

    library, host = call(command, "library", cwd=folder).strip(), hosting.built(folder)
    assert Path(library).resolve().is_relative_to(environment.resolve())
    check_host(host, folder, library=library, PATH="")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    """Shaders that other tests compiled would hide sources that the package lacks."""
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path / "cache"))


def test_from_a_wheel(tmp_path):
    call(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    install_and_upscale(wheel, tmp_path)


def test_from_a_git_url(tmp_path):
    """This installs the last commit, not the working tree."""
    install_and_upscale(f"git+{ROOT.as_uri()}", tmp_path)
