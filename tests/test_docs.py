"""The documentation's links lead somewhere, its commands parse, and its Python runs.

A block that is fenced as `py`, and not as `python`, is only shown.
"""

import re
import shlex
import shutil

import pytest
import typer
from markdown_it import MarkdownIt

from anygpu.cli import app
from tests import tested
from tests.docs import ROOT, blocks_of, run_page
from tests.language import folders

DOCS = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "examples/README.md", *DOCS]
RUN_ELSEWHERE = {
    *("adding-a-kernel.md", "adding-an-operator.md", "custom-kernels.md", "graphics.md"),
    *("low-level-api.md", "pytorch.md"),
}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda x: x.relative_to(ROOT).as_posix())


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links_of(page):
    inline = (child for token in tokens_of(page) for child in token.children or ())
    return [link for x in inline if (link := x.attrs.get("href") or x.attrs.get("src"))]


def anchors_of(page):
    tokens = tokens_of(page)
    headings = (tokens[i + 1].content for i, x in enumerate(tokens) if x.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links(page):
    for link in links_of(page):
        if "://" not in link:
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), link
            assert not anchor or anchor in anchors_of(target), link


@each_page
def test_commands_have_the_options_that_are_shown(page):
    commands = typer.main.get_command(app).commands
    for line in "".join(blocks_of(page, "sh")).replace("\\\n", "").splitlines():
        program, *words = shlex.split(line, comments=True) or [""]
        if program == "anygpu":
            commands[words[0]].make_context(words[0], words[1:])


def test_the_guides_stay_short():
    words = (len(x.read_text(encoding="utf-8").split()) for x in (ROOT / "docs").glob("*.md"))
    assert sum(words) < 18_000


@pytest.mark.parametrize(
    "page",
    [x for x in DOCS if x.name not in RUN_ELSEWHERE and blocks_of(x, "python")],
    ids=lambda x: x.name,
)
def test_the_code(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANYGPU_DEVICE", tested.name())
    shutil.copytree(ROOT / "examples", "examples")
    if page.name == "language-models.md":
        shutil.copytree(folders.tiny("llama"), "smollm2")
    run_page(page)
