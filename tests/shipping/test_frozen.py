"""Applications that PyInstaller has frozen. Each bundle has one test, so that it is made once."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from PyInstaller.archive.readers import CArchiveReader

from tests.shipping import confinement

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs Xvfb and unshare")

ROOT = Path(__file__).parents[2]
MODEL = ROOT / "examples/upscaler.onnx"
NO_DRIVER = {"VK_DRIVER_FILES": "/nonexistent.json", "VK_ICD_FILENAMES": "/nonexistent.json"}
# They are all installed, and something that anygpu imports names each of them.
UNWANTED = {"torch", "transformers", "scipy", "pytest", "huggingface_hub", "rich", "onnx.backend"}
UNWANTED |= {"ray", "pandas", "pyarrow"}
PROFILE = "addresses"
# The shaders of the other profiles, which would take minutes to compile, have about 3 MB.
OTHER_PROFILES_BYTES = 5e6

PLAIN_PROGRAM = """
import importlib, sys, numpy, anygpu, anygpu.ort

grey = numpy.full((1, 3, 5, 7), 0.5, numpy.float32)
for name in sys.argv[2:]:
    session = anygpu.Session(sys.argv[1], name, fallback=False)
    assert abs(session.run({"image": grey})["upscaled"] - 0.5).max() < 0.05
    print(session.report().device)
for name in anygpu.__all__:
    getattr(anygpu, name)

anygpu.ort.intercept()
onnxruntime = importlib.import_module("onnxruntime")  # which only the hook can have bundled
session = onnxruntime.InferenceSession(sys.argv[1], providers=["DmlExecutionProvider"])
assert abs(session.run(None, {"image": grey})[0] - 0.5).max() < 0.05
print(session.get_providers()[0])
"""


@pytest.fixture
def display():
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield f":{server.stdout.readline().strip()}"
        server.terminate()


def modules_of(program):
    return set(CArchiveReader(str(program)).open_embedded_archive("PYZ.pyz").toc)


def upscaled(photo):
    """By ONNX Runtime, in one piece."""
    image = np.asarray(photo, np.float32).transpose(2, 0, 1)[None] / 255
    (result,) = onnxruntime.InferenceSession(MODEL).run(None, {"image": image})
    return (result[0].transpose(1, 2, 0).clip(0, 1) * 255).round()


def use_the_upscaler(bundle, folder, **variables):
    """Cancel a large photo, upscale a small one, and return what the window shows at the end."""
    folder.mkdir()
    with Image.open(ROOT / "examples/chelsea.png") as file:
        photo = file.convert("RGB").crop((100, 100, 401, 177))
    photo.save(folder / "small.png")
    photo.resize((4096, 4096)).save(folder / "large.jpg")
    (folder / "text.png").write_text("no picture")
    steps = {
        "damaged": [f"open={folder}/text.png", "wait"],
        "running": [f"open={folder}/large.jpg", "wait", "upscale", "tile"],
        "cancelled": ["cancel", "wait"],
        "done": [f"open={folder}/small.png", "wait", "upscale", "wait"],
        "saved": [f"save={folder}/写真.png", "wait"],
    }
    command = [bundle / bundle.name, "--log", folder / "log.json", "--drive"]
    command += [step for group in steps.values() for step in group]
    result = confinement.run(command, bundle, **variables)
    assert result.returncode == 0, result.stderr
    log = iter(json.loads((folder / "log.json").read_text()))
    seen = {name: [next(log) for _ in group][-1] for name, group in steps.items()}

    assert "Cannot open text.png: cannot identify" in seen["damaged"]["warning"]
    assert seen["damaged"]["enabled"] == ["open"]
    done, tiles = seen["running"]["bar"]
    assert 0 < done < tiles and tiles >= 256 and seen["running"]["enabled"] == ["cancel"]
    assert seen["cancelled"]["status"] == "Cancelled"
    assert seen["cancelled"]["enabled"] == ["open", "upscale"]
    assert seen["done"]["bar"] == [2, 2]
    assert seen["saved"]["status"] == "Saved 写真.png"
    with Image.open(folder / "写真.png") as saved:
        assert np.abs(np.asarray(saved) - upscaled(photo)).max() <= 1
    return seen["saved"]["device"], seen["saved"]["warning"].splitlines()


def test_the_photo_upscaler_runs_read_only_with_no_compiler(tmp_path, display):
    freeze = [ROOT / "scripts/freeze.py", "--output", tmp_path, "--profile", PROFILE]
    subprocess.run([sys.executable, *freeze], check=True)
    bundle = tmp_path / "photo-upscaler"

    assert not modules_of(bundle / bundle.name) & {"slangpy", *UNWANTED}
    assert not [*bundle.rglob("*slang*.so*"), *bundle.rglob("libvulkan*")]
    size = sum(path.lstat().st_size for path in bundle.rglob("*") if not path.is_dir())
    assert size + OTHER_PROFILES_BYTES < 150e6

    with confinement.read_only(bundle):
        variables = {"DISPLAY": display, "ANYGPU_DEVICE": "vulkan"}
        device, warnings = use_the_upscaler(bundle, tmp_path / "vulkan", **variables)
        assert "vulkan:" in device and not warnings

        device, warnings = use_the_upscaler(bundle, tmp_path / "cpu", DISPLAY=display, **NO_DRIVER)
        assert device == "Runs on the CPU"
        assert len(warnings) == 1 and "there is no GPU" in warnings[0]


@pytest.mark.slow
def test_a_bundle_with_no_options_has_the_compiler_and_little_else(tmp_path):
    (tmp_path / "plain.py").write_text(PLAIN_PROGRAM)
    which = "from freeze import freezing_python; print(freezing_python())"
    python = subprocess.check_output([sys.executable, "-c", which], cwd=ROOT / "scripts", text=True)
    freeze = [python.splitlines()[-1], "-m", "PyInstaller", "--log-level", "WARN", "plain.py"]
    subprocess.run(freeze, cwd=tmp_path, check=True)
    bundle = tmp_path / "dist/plain"

    assert not modules_of(bundle / "plain") & UNWANTED
    assert not [x for name in ("*.onnx", "*.pb", "*.a", "*nvrtc*") for x in bundle.rglob(name)]
    devices = ["vulkan:0", "slangpy-vulkan:0", "cpu"]
    with confinement.read_only(bundle):
        result = confinement.run(
            [bundle / "plain", MODEL, *devices], bundle, ANYGPU_DEVICE="vulkan"
        )
    assert result.returncode == 0 and "FallbackWarning" not in result.stderr, result.stderr
    assert result.stdout.split()[-4:] == [*devices, "DmlExecutionProvider"]
