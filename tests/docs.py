"""Runs the code in the documentation."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_page(page, **given):
    """All its blocks, as one program that starts with the names `given`."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert blocks
    names = {"__name__": "__main__", **given}
    exec("\n".join(blocks), names)
    return names
