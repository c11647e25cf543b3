"""Bring the newest PyTorch, apart from the one in .venv, and the torchvision that needs it."""

import datetime
import os
import sys

from environment import CACHE, PYTHON, build_once, require

FOLDER = CACHE / "newest-torch"


def variables() -> dict[str, str]:
    """Install them, at most once a day. Returns the variables with which .venv imports them."""
    install = [
        PYTHON,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--target",
        FOLDER,
        "torch",
        "torchvision",
    ]
    build_once(FOLDER, (datetime.date.today(), sys.version_info[:2]), lambda: require(*install))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(FOLDER), os.getenv("PYTHONPATH")]))}
