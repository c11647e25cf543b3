"""`anygpu devices`."""

import importlib
import os
import sys
from dataclasses import replace

import pytest

import anygpu
import anygpu.ort
from anygpu.runtime.device import choice


def test_lists_every_device(cli):
    result = cli("devices")
    assert result.status == 0
    assert anygpu.devices()
    for info in anygpu.devices():
        assert info.id in result.out
        assert info.kind in result.out
    assert "slangpy-vulkan:0" in result.out


def test_explains_what_to_do_with_none(cli, monkeypatch):
    monkeypatch.setattr(anygpu, "devices", lambda api=None: [])
    result = cli("devices")
    assert result.status == 0
    assert "run on the CPU" in result.out
    assert "driver" in result.out


def test_says_how_to_use_a_software_driver(cli, monkeypatch):
    info = replace(anygpu.devices()[0], kind="software", name="[/bold]:cat:")
    monkeypatch.setattr(anygpu, "devices", lambda api=None: [info])
    result = cli("devices")
    assert f"--device {info.id}" in result.out
    assert "[/bold]:cat:" in result.out


@pytest.fixture
def install(tmp_path, monkeypatch):
    """As pip would, in a folder at the start of the path. The package fails to import."""
    monkeypatch.syspath_prepend(site := tmp_path / "site")
    monkeypatch.delitem(sys.modules, "onnxruntime", raising=False)

    def write(name, version, package="onnxruntime"):
        (record := site / f"{name.replace('-', '_')}-{version}.dist-info").mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (record / "RECORD").write_text(f"{package}/__init__.py,,\n")
        (site / package).mkdir(exist_ok=True)
        (site / package / "__init__.py").write_text("raise ImportError('DLL load failed')")
        os.utime(site, (0, len(list(site.iterdir()))))  # Python lists a folder once for each time
        importlib.invalidate_caches()
        return site / package / "__init__.py"

    return write


def test_diagnoses_variants_of_onnx_runtime_over_each_other(cli, install):
    install("onnxruntime-directml", "1.24.4")
    install("onnxruntime-gpu", "1.26.0")
    result = cli("devices")
    assert result.status == 0 and "vulkan:0" in result.out
    assert "onnxruntime-directml 1.24.4 and onnxruntime-gpu 1.26.0 are installed over" in result.err
    assert "`pip uninstall -y onnxruntime-directml onnxruntime-gpu`" in result.err
    with pytest.raises(anygpu.UnsupportedError, match=r"DLL load failed.*over each other"):
        anygpu.ort.register()


def test_diagnoses_what_uninstalling_one_variant_leaves(cli, install):
    install("onnxruntime-openvino", "1.24.1").unlink()
    assert "onnxruntime-openvino 1.24.1 has lost its files" in cli("devices").err


def test_plugins_and_a_variant_in_another_folder_are_no_conflict(cli, install, tmp_path):
    install("onnxruntime-gpu", "1.26.0")
    install("onnxruntime-qnn", "2.0.0", package="onnxruntime_qnn")
    install("onnxruntime-genai", "0.9.0", package="onnxruntime_genai")
    (tmp_path / "site" / "damaged-1.dist-info").mkdir()
    result = cli("devices")
    assert (result.status, result.err) == (0, "")


def test_the_version(cli):
    result = cli("--version")
    assert (result.status, result.out) == (0, f"anygpu {anygpu.__version__}\n")


def test_no_word_is_broken_at_eighty_columns(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = cli("devices").out
    assert max(map(len, text.splitlines())) <= 80
    assert set(anygpu.devices()[0].features) <= set(text.replace(",", " ").split())
    for text in (cli("--help").out, cli("run", "--help").out):
        assert "bool" not in text.lower() and "…" not in text


@pytest.mark.filterwarnings("always::anygpu.FallbackWarning")
def test_advice_names_options(cli, model, monkeypatch):
    info = anygpu.devices()[0]
    monkeypatch.delenv("ANYGPU_DEVICE", raising=False)
    monkeypatch.setitem(choice.POLICIES, "auto", ())
    path = model("(float[1] x) => (float[1] y)", "y = Neg(x)")
    for option in ("--fallback", "--no-fallback"):
        assert f"--device {info.api} would use" in cli("bench", path, "--seconds", 0.01, option).err
