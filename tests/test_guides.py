"""Follows the guides for contributors, in a copy of the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.docs import ROOT, blocks_of


@pytest.fixture
def checkout(tmp_path):
    for name in ("src", "tests", "scripts", "docs"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    return tmp_path


def follow(guide, checkout):
    """Add each block to the file that it names, and run the commands. Returns what they print."""
    for block in blocks_of(guide, "python", "slang", "text"):
        heading, _, code = block.partition("\n")
        with (checkout / heading.split()[1]).open("a", encoding="utf-8") as file:
            file.write(code)

    (commands,) = blocks_of(guide, "sh")
    printed = ""
    for line in commands.replace("\\\n", "").splitlines():
        words = shlex.split(line)
        result = subprocess.run(
            [sys.executable, *(words[1:] if words[0] == "python" else ["-m", *words])],
            cwd=checkout,
            env=os.environ | {"PYTHONPATH": str(checkout / "src")},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        printed += result.stdout
    return printed


def test_adding_an_operator(checkout):
    assert re.search(r"\b15 passed", follow("adding-an-operator.md", checkout))
    assert "`sinc(x)`" in (checkout / "docs/reference/ops.md").read_text(encoding="utf-8")


def test_adding_a_kernel(checkout):
    assert re.search(r"\b\d+ passed", follow("adding-a-kernel.md", checkout))
