"""What other vendors' drivers offer, and that real models' kernels fit their GPUs."""

import json
import subprocess
import sys

import pytest

from tests.models import zoo
from tests.models.architectures import ARCHITECTURES
from tests.vendors import python_on

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the drivers are for Linux")

ONE_OF_EACH_VENDOR = ["amd:phoenix", "intel:lnl", "adreno:750", "apple:m1"]
OTHERS = [
    *("amd:navi31", "amd:gfx1201", "amd:navi21", "amd:vega10"),
    *("intel:dg2", "intel:bmg", "intel:tgl"),
]


def printed(gpu, program):
    result = python_on(gpu, "-c", program, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    ("gpu", "subgroup", "registers"),
    [
        ("adreno:750", 64, 128),
        ("amd:vega10", 64, 128),
        ("apple:m1", 32, 128),
        ("intel:lnl", 16, 96),
    ],
)
def test_capabilities(gpu, subgroup, registers):
    program = (
        "from anygpu.backends.vulkan.adapter import adapters; x = adapters()[0].capabilities(()); "
        "print(x.subgroup, x.registers, {'float16', 'int16', 'int8', 'subgroups'} <= x.features)"
    )
    assert printed(gpu, program) == f"{subgroup} {registers} True"


def test_a_driver_that_never_ends_its_work_is_passed_over_without_spinning():
    """These drivers are such. AMD's also has addresses with the top bit set."""
    program = """
import os, time, warnings, anygpu
from anygpu.runtime.device import self_test
self_test._SECONDS_FOR_A_COPY = 2
os.environ.pop("ANYGPU_DEVICE", None)
start = time.process_time()
with warnings.catch_warnings(record=True) as caught:
    device = anygpu.Device("auto")
print(device.info.id, time.process_time() - start < 1, caught[0].message)
"""
    line = printed("amd:navi31", program)
    assert line.startswith("cpu True") and "did not end within 2 seconds" in line


def models(every):
    paths = [zoo.resnet50(), zoo.minilm(), zoo.smollm2_int4()]
    if every:
        (unet,) = (x.path() for x in ARCHITECTURES if x.family == "diffusion")
        paths += [zoo.whisper_encoder(), zoo.ocr_recogniser(), unet]
    return paths


@pytest.mark.models
@pytest.mark.parametrize(
    ("gpu", "every"),
    [
        *((x, False) for x in ONE_OF_EACH_VENDOR),
        *(pytest.param(x, True, marks=pytest.mark.slow) for x in ONE_OF_EACH_VENDOR + OTHERS),
    ],
)
def test_the_kernels_of_real_models_fit(gpu, every, tmp_path):
    report, paths = tmp_path / "rows.json", models(every)
    options = ["--gpu", gpu, "--json", report, "--precision=float16", "--precision=float32"]
    subprocess.run([sys.executable, "-m", "tests.vendors", *options, *paths], check=True)
    rows = json.loads(report.read_text())
    assert {row["model"] for row in rows} == {path.name for path in paths}

    heavy = [x for x in rows if x["kernel"].split()[0].endswith(("_product", "_attention"))]
    assert len(heavy) > 100 and not [row for row in heavy if row["spills"]]
    assert sum(bool(row["spills"]) for row in rows) <= 0.05 * (len(rows) - len(heavy))
    if gpu.startswith("amd"):
        assert min(row["waves"] for row in heavy) >= (2 if gpu == "amd:vega10" else 4)
