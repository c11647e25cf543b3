"""Runs the code in the documentation."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def blocks_of(page, *languages):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^```(?:{'|'.join(languages)})\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run_page(page, stand_ins=None, **given):
    """All its blocks, as one program that starts with the names `given`.

    `stand_ins` maps a phrase to further names, for the blocks from the one that has it.
    """
    blocks = blocks_of(page, "python")
    assert blocks
    names = {"__name__": "__main__", **given}
    for block in blocks:
        for phrase, further in (stand_ins or {}).items():
            if phrase in block:
                names |= further
        exec(block, names)
    return names
