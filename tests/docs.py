"""Runs the code in the documentation."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def blocks_of(page, *languages):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^```(?:{'|'.join(languages)})\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run_page(page):
    """All its blocks, as one program."""
    blocks, names = blocks_of(page, "python"), {"__name__": "__main__"}
    assert blocks
    for block in blocks:
        exec(block, names)
