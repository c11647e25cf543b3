"""Builds models' pipelines with other vendors' compilers, on a machine that has no GPU."""

import os
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).parents[2]


def python_on(gpu, *arguments, **options):
    """Run Python on that GPU's driver. Its verdicts are made up, so it has a cache of its own."""
    cache = str(_ROOT / ".cache" / "vendors-shaders")
    variables = os.environ | {"ANYGPU_CACHE_DIR": cache, "MESA_SHADER_CACHE_DISABLE": "true"}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_ROOT), os.getenv("PYTHONPATH")]))
    command = [sys.executable, _ROOT / "scripts" / "vendors.py", gpu, sys.executable, *arguments]
    return subprocess.run(command, env=variables, **options)
