"""The shaders that the tests use on each profile of device.

`python -m tests.targets.corpus [--all]` collects those for Direct3D into .cache, for a Windows
Python under Wine, which lacks the packages that those tests import.
"""

import hashlib
import os
import pickle
import random
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]
_KERNEL_TESTS = [
    "tests/kernels",
    "--ignore=tests/kernels/test_fragments.py",  # which are not portable
    "--ignore=tests/kernels/test_other_gpus.py",
    "tests/ops/test_rows.py::test_on_the_device",
    "tests/runtime/test_custom_kernels.py",
    "tests/runtime/test_custom_uses.py",
    "tests/targets/others.py",
]
_TESTS = {
    "kernels": _KERNEL_TESTS,
    "all": [
        *_KERNEL_TESTS,
        *(f"tests/onnx/test_{x}_operators.py" for x in ("standard", "microsoft", "classical")),
        "tests/onnx/test_changing_sizes.py",
        *(f"tests/images/test_{x}.py" for x in ("inputs", "outputs", "video")),
        "tests/compiler",
    ],
}
FOR_DIRECT3D = [("d3d12", "all"), ("floor", "kernels"), ("unspecialised", "kernels")]
SAMPLED_FOR_DIRECT3D = [("d3d12", "kernels"), ("unspecialised", "kernels")]
_FOLDER = ROOT / ".cache" / "targets"
_SOURCES = ("src", "tests")
_SAMPLES_OF_A_FAMILY = 2
# These use cooperative matrices, which only Vulkan is offered.
_NOT_PORTABLE = r"codes|cooperative|fragment|matrices|subgroup_grid"


def _state():
    files = (x for folder in _SOURCES for x in (ROOT / folder).rglob("*"))
    contents = sorted(x.read_bytes() for x in files if x.suffix in (".py", ".slang"))
    return hashlib.sha256(b"".join(contents)).hexdigest()[:16]


def _record(profile, tests, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, "shaders")
        plugins = ["-p", "tests.targets.recorder", "-p", "no:cacheprovider"]
        result = subprocess.run(
            [sys.executable, "-m", "pytest", *plugins, "-q", "--tb=line", *tests],
            cwd=ROOT,
            env=os.environ | {"ANYGPU_TEST_PROFILE": profile, "ANYGPU_TEST_SHADERS": str(partial)},
            capture_output=True,
            text=True,
        )
        assert result.returncode in (0, 1) and partial.exists(), result.stdout + result.stderr
        for stale in path.parent.glob(f"{path.stem}.*"):
            stale.unlink(missing_ok=True)
        partial.replace(path)


def shaders_of(profile, tests):
    """Each shader, with the first test that uses it. The tests are `kernels` or `all`."""
    path = _FOLDER / f"{profile}-{tests}.{_state()}"
    if not path.exists():
        _record(profile, _TESTS[tests], path)
    return pickle.loads(path.read_bytes())


def files_of(shader):
    return frozenset(re.findall(r'^#line 1 "(.+\.slang)"', shader.source, re.MULTILINE))


def portable_files():
    folder = ROOT / "src" / "anygpu" / "kernels"
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*.slang")}
    return {name for name in files if not re.search(_NOT_PORTABLE, name)}


def sample(profile):
    """A seeded few of each family, which is a set of files or a custom kernel."""
    shaders, families = shaders_of(profile, "kernels"), defaultdict(list)
    for shader in shaders:
        families[files_of(shader), shader.custom].append(shader)
    choose = random.Random(0).sample
    chosen = (choose(x, min(len(x), _SAMPLES_OF_A_FAMILY)) for x in families.values())
    return {shader: shaders[shader] for few in chosen for shader in few}


if __name__ == "__main__":
    for pair in FOR_DIRECT3D if "--all" in sys.argv else SAMPLED_FOR_DIRECT3D:
        shaders_of(*pair)
