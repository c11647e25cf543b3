"""The Windows build, on Vulkan and on Direct3D 12, which `scripts/test.py --windows` makes."""

import subprocess
import sys

import numpy as np
import pytest

from tests.export import small
from tests.export.driving import Driver, Status
from tests.export.for_windows import FOLDER
from tests.export.test_building import assert_is_upscaled, small_photo
from tests.export.test_running import Y, assert_layer_is_right, refused
from tests.models.matching import on_cpu

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="this is not Windows")


@pytest.fixture(scope="module")
def driver():
    with Driver(FOLDER) as started:
        yield started


@pytest.mark.parametrize(
    ("device", "without", "profile"),
    [
        ("vulkan", "", "addresses"),
        ("d3d12", "float16", "d3d12-int64"),
        ("d3d12", "int64", "d3d12-floor"),
    ],
)
def test_a_layer_with_a_cold_and_a_warm_cache(driver, tmp_path, device, without, profile):
    for _ in range(2):
        session = driver.open("layer", device, without=without, cache=tmp_path / "cäche")
        assert session.profile == profile
        for rows in (5, 200, 17):
            assert_layer_is_right(session, rows)
        session.close()
    assert any((tmp_path / "cäche").iterdir())


@pytest.mark.parametrize("device", ["vulkan", "d3d12"])
def test_loops_and_a_bad_index_on_a_shared_device(driver, device):
    lookup = driver.open("lookup", device)
    refused(Status.BAD_VALUE, "index", lookup.run, {"i": np.array([24])}, Y)
    for name in ("growing", "scanning"):
        session, reference = driver.open(name, share=lookup), on_cpu(FOLDER / f"{name}.onnx")
        for feed in small.CONTROL_FLOW[name]:
            expected = reference(feed)
            for output, actual in session.like(feed, expected).items():
                np.testing.assert_allclose(actual, expected[output], atol=1e-5, strict=True)


def test_a_frame_in_the_applications_command_list(tmp_path):
    paths = FOLDER / "upscaler.weights", small_photo(tmp_path), tmp_path / "large.ppm"
    subprocess.run([FOLDER / "frame.exe", *paths], check=True)
    assert_is_upscaled(tmp_path)
