"""Runs programs under `anygpu exec`, in processes of their own so that no patch outlives a test."""

import os
import re
import subprocess
import sys

EXEC = ("-m", "anygpu", "exec")


def python(*arguments, cwd, stdin="", **variables):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"ANYGPU_DEVICE": "vulkan"} | variables,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=600,
    )


def reported(result):
    """The numbers of sessions and dispatches that `--report` says ran on Vulkan."""
    found = re.search(r"anygpu ran (\d+) sessions? on vulkan.* (\d+) dispatch", result.stderr)
    assert found and result.returncode == 0, result.stderr
    return int(found[1]), int(found[2])
