"""Runs a program in a process of its own, since a process registers and opens the device once."""

import os
import subprocess
import sys
import textwrap


def start(source, folder, *, before=(), arguments=(), **variables):
    """A variable that is None is removed."""
    path = folder / "program.py"
    if not path.exists() or path.read_text() != textwrap.dedent(source):
        path.write_text(textwrap.dedent(source))
    variables = os.environ | {"ANYGPU_DEVICE": "vulkan", "OMP_NUM_THREADS": "1"} | variables
    return subprocess.Popen(
        [sys.executable, *before, path, *map(str, arguments)],
        env={name: value for name, value in variables.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """Its output and its errors, if it succeeds."""
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output, errors


def run(source, folder, **options):
    return finish(start(source, folder, **options))
