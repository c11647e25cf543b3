"""The commands that test Direct3D 12, for the Windows Python of windows.py."""

import subprocess
from pathlib import Path

import windows
from environment import PYTHON, ROOT

MODELS = "tests/models/test_real_models.py"
RENDERER = "tests/graphics/test_slangpy.py"
# The last of these runs after all others, and fails unless they reached every portable kernel.
KERNELS = [
    *("tests/kernels", "tests/targets/test_direct3d.py", "tests/backends/test_slangpy.py"),
    "tests/targets/every_kernel.py",
]
PART = [
    *KERNELS,
    "tests/runtime/test_custom_kernels.py",
    f"{RENDERER}::test_earlier_frames_and_state_stay_on_the_device",
]
EVERYTHING = [
    *(*KERNELS, "tests/runtime", RENDERER),
    *(f"{MODELS}::test_{name}" for name in ("magika", "minilm", "ocr_detector")),
]
DIFFERENTIAL = ["-m", "tests.differential", "--device", "d3d12", "--graphs", "500"]
FETCH = """
from tests.models import zoo
zoo.minilm(), zoo.minilm_tokenizer(), zoo.ocr_detector()
print(zoo.magika().parents[1])
"""


def pytest(tests: list[str], arguments: list[str]) -> list[str]:
    """`tests` give way to any that the arguments name."""
    names_tests = any(Path(x).parts[:1] == ("tests",) for x in arguments)
    chosen = arguments if names_tests else [*tests, *arguments]
    return windows.pytest(["-p", "tests.targets.vkd3d", "--device=d3d12", *chosen])


def fetched_models() -> dict[str, str]:
    """The Windows Python cannot download them, so it gets this system's folder."""
    printed = subprocess.check_output([PYTHON, "-c", FETCH], cwd=ROOT, text=True)
    return {"ANYGPU_TEST_MODELS": windows.windows_path(Path(printed.splitlines()[-1]))}
