"""Runs a few lines in a process of their own."""

import subprocess
import sys
import textwrap
from pathlib import Path

from tests import tested

ROOT = Path(__file__).parents[2]
PATIENCE = 300  # seconds, after which it has hung


def start(*parts, device=None, prefix=(), **options):
    """The program finds the name of its device in DEVICE."""
    text = "\n".join([f"DEVICE = {device or tested.name()!r}", *map(textwrap.dedent, parts)])
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*prefix, sys.executable, "-u", "-c", text]
    return subprocess.Popen(command, cwd=ROOT, text=True, **streams, **options)


def finish(process):
    """Its status, its output and its errors."""
    try:
        out, err = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    return process.returncode, out, err


def run(*parts, **options):
    return finish(start(*parts, **options))
