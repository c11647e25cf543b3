"""Implicit layers stay out of our instances. The layer here is Mesa's overlay, made implicit."""

import json
import os
import subprocess
import sys

import pytest

from anygpu.backends import environment
from anygpu.backends.vulkan import layers

LIBRARY, OFF = "libVkLayer_MESA_overlay.so", "DISABLE_THE_OVERLAY"
PROGRAM = f"""
import os, sys
sys.modules["torch"] = None  # which SlangPy would import
import anygpu
from anygpu.backends import environment
device = anygpu.Device(sys.argv[1])
assert device.tensor([1.0, 2.0]).numpy().tolist() == [1, 2]
assert environment.get({OFF!r}) is None and {OFF!r} not in os.environ
print({LIBRARY!r} in open("/proc/self/maps").read())
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    folder = tmp_path / "vulkan" / "implicit_layer.d"
    folder.mkdir(parents=True)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setenv("VK_ADD_IMPLICIT_LAYER_PATH", str(folder))
    for variable in (*layers._ASKED_FOR, "AMD_VULKAN_ICD", OFF):
        monkeypatch.delenv(variable, raising=False)

    def write(name="VK_LAYER_GAME_overlay", **more):
        layer = {"name": name, "type": "GLOBAL", "library_path": LIBRARY, "description": name}
        layer |= {"api_version": "1.3.211", "implementation_version": "1"}
        layer |= {"disable_environment": {OFF: "1"}, **more}
        path = folder / f"{name}.json"
        path.write_text(json.dumps({"file_format_version": "1.0.0", "layer": layer}))
        return path

    return write


def is_loaded(device):
    command = [sys.executable, "-c", PROGRAM, device]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return {"True": True, "False": False}[result.stdout.split()[-1]]


@pytest.mark.skipif(sys.platform != "linux", reason="Mesa's overlay is for Linux")
def test_the_loader_takes_an_overlay_only_if_the_user_allows_it(install, monkeypatch):
    install()
    assert not is_loaded("vulkan")
    assert not is_loaded("slangpy-vulkan")
    monkeypatch.setenv("VK_LOADER_LAYERS_ALLOW", "*_game_*")
    assert is_loaded("vulkan")


def is_off():
    with layers.kept_out():
        return environment.get(OFF) is not None


@pytest.mark.parametrize(
    ("name", "off"),
    [
        *(("VK_LAYER_OBS_HOOK", True), ("VK_LAYER_AMD_switchable_graphics_64", True)),
        *(("VK_LAYER_NV_optimus", False), ("VK_LAYER_MESA_device_select", False)),
        *(("VK_LAYER_RENDERDOC_Capture", False), ("VK_LAYER_LUNARG_override", False)),
        ("VK_LAYER_NV_nomad_release_public_2024_1_1", False),
    ],
)
def test_tools_and_layers_that_order_gpus_stay(install, name, off):
    install(name)
    assert is_off() == off


def test_an_overlay_that_its_launcher_turns_on_stays_out(install, monkeypatch):
    install("VK_LAYER_VALVE_steam_overlay_64", enable_environment={"ENABLE_THE_OVERLAY": "1"})
    monkeypatch.setenv("ENABLE_THE_OVERLAY", "1")
    assert is_off()


@pytest.mark.parametrize(
    ("variable", "value", "off"),
    [
        ("VK_INSTANCE_LAYERS", f"VK_LAYER_other{os.pathsep}VK_LAYER_GAME_overlay", False),
        ("VK_LOADER_LAYERS_ENABLE", "*other,*overlay", False),
        ("VK_LOADER_LAYERS_ALLOW", "~all~", False),
        ("VK_LOADER_LAYERS_ALLOW", "*other", True),
    ],
)
def test_a_layer_that_the_user_names_stays(install, monkeypatch, variable, value, off):
    install()
    monkeypatch.setenv(variable, value)
    assert is_off() == off


def test_the_environment_is_left_as_it_was(install, monkeypatch):
    install()
    with pytest.raises(KeyboardInterrupt), layers.kept_out():
        raise KeyboardInterrupt
    assert environment.get(OFF) is None
    environment._put(OFF, "from native code")
    try:
        assert is_off() and environment.get(OFF) == "from native code"
    finally:
        environment._put(OFF, None)


def test_damaged_manifests_do_not_hide_a_good_one(install):
    for number, text in enumerate([b"", b"[]", b"\xff{", b'{"layer": 3}', b'{"layers": [[]]}']):
        install(f"damaged{number}").write_bytes(text)
    install("odd", disable_environment={"A=B": "1", "": "1", "\ud800": "1"})
    good = install()
    several = {"layers": [json.loads(good.read_text())["layer"]]}
    good.write_text(json.dumps(several), encoding="utf-8-sig")
    assert is_off()
