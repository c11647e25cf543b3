"""Hooks for PyInstaller, which finds them through the entry point `pyinstaller40`.

It follows every import statement, also one that never runs. So the hooks for our dependencies cut
their optional imports. A package that the application itself imports is bundled all the same.
"""

from pathlib import Path


def hook_dirs() -> list[str]:
    return [str(Path(__file__).parent)]
