"""Bring the oldest ONNX Runtime that pyproject.toml allows, apart from the newest in .venv."""

import os
import subprocess
import sys

from environment import CACHE, PYTHON, build_once, project, require

FOLDER = CACHE / "oldest-onnxruntime"


def variables() -> dict[str, str]:
    """Install it, and return the variables with which .venv's Python imports it."""
    (requirement,) = project()["optional-dependencies"]["cpu"]
    pinned = requirement.replace(">=", "==")
    install = [PYTHON, "-m", "pip", "install", "--quiet", "--no-deps", "--target", FOLDER, pinned]
    build_once(FOLDER, (pinned, sys.version_info[:2]), lambda: require(*install))

    path = {"PYTHONPATH": os.pathsep.join(filter(None, [str(FOLDER), os.getenv("PYTHONPATH")]))}
    probe = [PYTHON, "-c", "import onnxruntime; print(onnxruntime.__file__)"]
    found = subprocess.check_output(probe, env=os.environ | path, text=True).strip()
    if not found.startswith(str(FOLDER)):
        sys.exit(f"Python imports {found}, and not the ONNX Runtime in {FOLDER}.")
    return path
