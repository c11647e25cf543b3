"""Nothing needs a console, a home, a folder that can be written, or SlangPy."""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import platformdirs
import pytest
from packaging.requirements import Requirement
from PIL import Image

import anygpu
from anygpu import cli
from anygpu.backends import cache
from anygpu.onnx.hub import Address
from anygpu.qualify.report import storage
from anygpu.startup import sitecustomize
from tests.shipping import confinement

ROOT = Path(__file__).parents[2]
MODEL = ROOT / "examples/upscaler.onnx"

RUN = """
import sys, numpy, anygpu
session = anygpu.Session(sys.argv[1], "vulkan")
result = session.run({"image": numpy.full((1, 3, 5, 7), 0.5, numpy.float32)})["upscaled"]
assert abs(result - 0.5).max() < 0.05
print(session.report().device)
"""
# All but the parts that are for SlangPy's or PyTorch's own users.
IMPORT_ALL = """
import importlib, pathlib, sys
sys.modules["slangpy"] = None
import anygpu
apart = ("backends.slangpy.", "graphics.encoders", "torch", "_pyinstaller.", "__main__")
package = pathlib.Path(anygpu.__file__).parent
for path in package.rglob("*.py"):
    name = ".".join(path.relative_to(package).with_suffix("").parts)
    if not any(part in name for part in apart):
        importlib.import_module(f"anygpu.{name}".removesuffix(".__init__"))
anygpu.devices()
"""


def close_the_console(monkeypatch):
    """In the test itself, since pytest puts its own streams back after a fixture."""
    for name in ("stdin", "stdout", "stderr", "__stdin__", "__stdout__", "__stderr__"):
        monkeypatch.setattr(sys, name, None)


def status_of(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["anygpu", *map(str, arguments)])
    with pytest.raises(SystemExit) as ending:
        cli.main()
    return ending.value.code


def test_the_commands_need_no_console(tmp_path, monkeypatch):
    (photos := tmp_path / "photos").mkdir()
    Image.new("RGB", (6, 4)).save(photos / "a.png")
    close_the_console(monkeypatch)
    assert status_of(monkeypatch, "devices") == 0
    assert status_of(monkeypatch, "--help") == 0
    options = ["-o", tmp_path / "out", "--device", "cpu"]
    assert status_of(monkeypatch, "run", MODEL, photos, *options) == 0
    assert (tmp_path / "out/a.png").exists()
    assert status_of(monkeypatch, "run", tmp_path / "absent.onnx", photos, *options) == 1


def test_a_download_needs_no_console(monkeypatch):
    import huggingface_hub
    from huggingface_hub import utils

    def download(repository, name, revision):
        with utils.tqdm(total=1) as bar:
            bar.update()
        return MODEL

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    close_the_console(monkeypatch)
    try:
        assert Address("owner/repository", None, "model.onnx").download() == MODEL
    finally:
        utils.enable_progress_bars()


def test_a_failure_to_serve_a_program_needs_no_console(monkeypatch):
    monkeypatch.setitem(sys.modules, "anygpu.cli.torch_directml", None)
    close_the_console(monkeypatch)
    with pytest.raises(ImportError, match="anygpu cannot serve torch_directml"):
        sitecustomize._TorchDirectml().exec_module(None)


def test_exec_does_not_take_a_frozen_application_for_python(monkeypatch, capsys):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert status_of(monkeypatch, "exec", "program.py") == 1
    assert "exec needs a Python interpreter" in capsys.readouterr().err


def test_with_no_home_nothing_is_cached_in_the_working_folder(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("could not determine the home directory")

    monkeypatch.delenv("ANYGPU_CACHE_DIR", raising=False)
    monkeypatch.chdir(tmp_path)
    for answer in (fail, lambda *_, **__: Path("~/.cache/anygpu")):
        monkeypatch.setattr(platformdirs, "user_cache_path", answer)
        cache.store("shaders", "key", b"code")
        assert cache.load("shaders", "key") is None
    assert not list(tmp_path.iterdir())


def test_a_folder_that_windows_denies_is_tried_once(tmp_path, monkeypatch):
    """There `os.access` says yes, so `tempfile` takes a refusal for a name that is in use."""
    tries = []

    def deny(path, *_, **__):
        tries.append(path)
        raise PermissionError(13, "Access is denied")

    (tmp_path / "shaders").mkdir()
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    with monkeypatch.context() as denied:
        windows = type(os)("os")
        vars(windows).update(vars(os), name="nt", open=deny, mkdir=deny)
        denied.setattr(tempfile, "_os", windows)
        denied.setattr(os, "open", deny)
        denied.setattr(Path, "open", deny)
        cache.store("shaders", "key", b"code")
        with pytest.raises(anygpu.InputError, match="Access is denied"):
            storage.write(tmp_path / "report.json", "{}")
    assert len(tries) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="it needs unshare")
def test_a_model_runs_with_no_home_and_nowhere_to_write(tmp_path):
    variables = {"HOME": None, "PYTHONPATH": os.getenv("PYTHONPATH")}
    with confinement.read_only(tmp_path):
        result = confinement.run([sys.executable, "-c", RUN, MODEL], tmp_path, **variables)
    assert result.stdout.startswith("vulkan:"), result.stderr


def test_without_slangpy_all_imports_and_the_cpu_says_how_to_get_the_gpu():
    command = [sys.executable, "-c", IMPORT_ALL + RUN, MODEL]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.stdout == "cpu\n", result.stderr
    assert "install the package slangpy, or run `anygpu precompile`" in result.stderr


def mac(darwin):
    version = f"Darwin Kernel Version {darwin}.1.0: Mon Oct 20 2025; root:xnu/RELEASE_ARM64_T6000"
    return {"sys_platform": "darwin", "platform_machine": "arm64", "platform_version": version}


@pytest.mark.parametrize(
    ("system", "has_wheel"),
    [
        ({}, True),
        ({"platform_machine": "aarch64"}, True),
        ({"sys_platform": "win32", "platform_machine": "AMD64"}, True),
        (mac(25), True),
        (mac(26), True),
        *((mac(darwin), False) for darwin in range(20, 25)),
        (mac(25) | {"platform_machine": "x86_64"}, False),
        ({"sys_platform": "win32", "platform_machine": "ARM64"}, False),
        *(({"platform_machine": name}, False) for name in ("armv7l", "riscv64", "x86", "")),
        ({"sys_platform": "freebsd14"}, False),
        ({"python_version": "3.15"}, False),
        ({"implementation_name": "pypy"}, False),
    ],
)
def test_slangpy_is_required_only_where_it_has_a_wheel(system, has_wheel):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    (slangpy,) = (x for x in map(Requirement, project["dependencies"]) if x.name == "slangpy")
    linux = {
        "sys_platform": "linux",
        "platform_machine": "x86_64",
        "platform_version": "#1 SMP PREEMPT_DYNAMIC Debian 6.1.112-1 (2024-09-30)",
        "python_version": "3.12",
        "implementation_name": "cpython",
    }
    assert slangpy.marker.evaluate(linux | system) is has_wheel
