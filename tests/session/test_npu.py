"""The hand-over to ONNX Runtime's NPU providers."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import anygpu
from anygpu.session.cpu import npu
from tests.images.models import UPSCALER


def python_on_an_intel_processor():
    """The plug-in offers its CPU device on no other, so elsewhere one is emulated."""
    info = Path("/proc/cpuinfo")
    if not info.exists() or "GenuineIntel" in info.read_text():
        return [sys.executable]
    qemu = shutil.which("qemu-x86_64")
    assert qemu, "this needs Debian's qemu-user, which scripts/test.py installs"
    return [qemu, "-cpu", "max,vendor=GenuineIntel", sys.executable]


def test_the_openvino_plug_in_runs_what_it_can():
    pytest.importorskip("onnxruntime_ep_openvino", reason="it has no wheel for this platform")
    command = [*python_on_an_intel_processor(), Path(__file__).with_name("on_openvino.py")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    facts = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
    assert facts.pop("negated") == pytest.approx([-7] * 12)
    assert "(Det) cannot run on npu:cpu: OpenVINO" in facts.pop("refusal")
    assert facts == {
        "providers": ["OpenVINOExecutionProvider", "CPUExecutionProvider"],
        "device": "npu:cpu",
        "determinant": pytest.approx(-2),
        "fallbacks": ["Det"],
        "warnings": ["FallbackWarning"],
    }


def test_with_no_provider_it_names_the_packages(monkeypatch):
    monkeypatch.setattr(npu, "_has_plug_in", lambda module: False)
    monkeypatch.setenv("ANYGPU_DEVICE", "NPU")
    packages = "onnxruntime-ep-openvino.*onnxruntime-qnn.*onnxruntime-vitisai"
    with pytest.raises(anygpu.DeviceError, match=packages):
        anygpu.Session(UPSCALER)
    with pytest.raises(anygpu.DeviceError, match="give 'npu' to a Session"):
        anygpu.Device("npu")


def test_with_no_driver_at_all_the_same_program_runs(tmp_path):
    program = (
        "import anygpu, numpy, sys\n"
        "session = anygpu.Session(sys.argv[1])\n"
        "grey = numpy.full((4, 6, 3), 128, 'uint8')\n"
        "image = session.run({'image': grey}, outputs={'upscaled': 'image'})['upscaled']\n"
        "print(session.report().device, image.size)"
    )
    nowhere = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "none.json"))
    environment = os.environ | nowhere | {"ANYGPU_DEVICE": ""}
    command = [sys.executable, "-c", program, UPSCALER]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert result.stdout == "cpu (12, 8)\n"
    assert result.stderr.count("FallbackWarning") == 1
