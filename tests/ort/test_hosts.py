"""The provider's library, in a C program. The host refuses the CPU, and checks its own signals."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import anygpu
import anygpu.ort
from tests.models import samples, zoo
from tests.ort import hosting
from tests.ort.hosting import ROOT

UPSCALER = ROOT / "examples/upscaler.onnx"
PICTURE = {"image": np.random.default_rng(0).random((1, 3, 9, 11), np.float32)}
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="it makes links")


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return hosting.built(tmp_path_factory.mktemp("host"))


def check(host, folder, model=UPSCALER, feeds=PICTURE, library=None, **variables):
    library = library or anygpu.ort.library_path()
    result, data = hosting.run(host, library, model, feeds, folder, **variables)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
    expected = onnxruntime.InferenceSession(model).run(None, feeds)[0]
    np.testing.assert_allclose(np.frombuffer(data, expected.dtype), expected.ravel(), atol=2e-4)


def test_a_host_with_a_stale_python_in_its_variables(host, tmp_path):
    check(host, tmp_path, PYTHONHOME=str(tmp_path), LC_ALL="C.UTF-8")


@posix_only
def test_a_host_that_releases_nothing_exits_cleanly(host, tmp_path):
    check(host, tmp_path, HOST_LEAKS="1", ANYGPU_CACHE_DIR=str(tmp_path / "кэш"))


@pytest.mark.models
def test_minilm(host, tmp_path):
    check(host, tmp_path, zoo.minilm(), samples.sentences(zoo.minilm_tokenizer(), 2))


@pytest.mark.models
def test_an_ocr_model(host, tmp_path):
    check(host, tmp_path, zoo.ocr_detector(), {"x": samples.page(64, 128)})


@posix_only
def test_a_python_that_is_shipped_beside_the_library(host, tmp_path):
    """It is told from the real one by a module that it alone has."""
    (folder := tmp_path / "Zoë 写真").mkdir()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "python"], check=True)
    (site,) = folder.glob("python/lib/*/site-packages")
    lent = Path(anygpu.__file__).parents[1], sysconfig.get_path("purelib")
    mark = f"import os; os.makedirs({str(tmp_path / 'started')!a}, exist_ok=True)"
    (site / "lent.pth").write_text("\n".join([*map(str, lent), mark]))
    check(host, tmp_path, library=shutil.copy(anygpu.ort.library_path(), folder))
    assert (tmp_path / "started").exists()


def failure(host, folder, python):
    library = anygpu.ort.library_path()
    result, _ = hosting.run(host, library, UPSCALER, PICTURE, folder, ANYGPU_PYTHON=str(python))
    assert result.returncode == 1
    return result.stderr


def test_no_python_is_a_status(host, tmp_path):
    assert "found no Python" in failure(host, tmp_path, tmp_path)


@posix_only
def test_a_python_that_lacks_our_requirements_is_a_status(host, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    assert "ModuleNotFoundError" in failure(host, tmp_path, tmp_path / "bare")


def test_the_command_prints_the_path():
    printed = subprocess.check_output([sys.executable, "-m", "anygpu", "library"])
    assert os.fsdecode(printed).strip() == anygpu.ort.library_path()


@pytest.mark.parametrize("platform", ["macosx-14.0-arm64", "linux-riscv64", "win32"])
def test_other_platforms_are_refused(monkeypatch, platform):
    monkeypatch.setattr(sysconfig, "get_platform", lambda: platform)
    with pytest.raises(anygpu.UnsupportedError, match=f"Linux or Windows.*{platform}"):
        anygpu.ort.library_path()


@posix_only
def test_the_tables_are_those_of_the_headers():
    program = "import ort_tables as x; assert x.tables() == x.TABLES.read_text()"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT / "scripts", check=True)
