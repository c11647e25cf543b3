"""The page, in headless Chromium."""

import dataclasses
import shutil

import pytest
from playwright.sync_api import sync_playwright

from anygpu.qualify.render.page import to_html
from anygpu.qualify.report import storage
from tests.qualify.test_reports import VERSION_1

MARKUP = "</title></style></svg>\"'><img src=x onerror=alert(1)><script>alert(2)</script>&amp;"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    assert program, "these tests need Chromium on PATH; scripts/test.py installs it with apt"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    path = tmp_path / "report.html"

    def load(report, width=1100):
        path.write_text(to_html(report), "utf-8")
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(path.as_uri())
        return page

    yield load
    page.close()
    assert (requests, errors) == ([path.as_uri()], [])


def width_of(locator):
    return locator.bounding_box()["width"]


def test_charts_show_the_figures(show):
    page = show(storage.read(VERSION_1))
    assert page.inner_text(".headline b") == "40%"
    covered = width_of(page.locator(".stack .covered")) / width_of(page.locator(".stack"))
    assert covered == pytest.approx(0.4, abs=0.005)
    bars = [width_of(x) for x in page.locator("#vendors rect:not(.pale)").all()]
    assert len(bars) == 5 and bars == sorted(set(bars))
    assert page.locator("#vendors .label").first.inner_text() == "NVIDIA, vulkan"
    assert "/head/MatMul" in page.inner_text(".alarm")


def with_markup(value):
    """In every string that is not one of a fixed few."""
    if dataclasses.is_dataclass(value):
        free = (x.name for x in dataclasses.fields(value))
        free = (name for name in free if name not in ("status", "verdict", "cause"))
        return dataclasses.replace(value, **{x: with_markup(getattr(value, x)) for x in free})
    if isinstance(value, list):
        return list(map(with_markup, value))
    return value + MARKUP if isinstance(value, str) else value


@pytest.mark.parametrize("width", [340, 860])
@pytest.mark.parametrize("merged", [True, False])
def test_names_stay_text_and_fit(show, merged, width):
    report = with_markup(storage.read(VERSION_1))
    if not merged:
        report.machines = [dataclasses.replace(report.machines[3], share=1)]
    page = show(report, width)
    assert page.inner_text("h1") == f"example.onnx{MARKUP}"
    assert f"/head/MatMul{MARKUP}" in page.inner_text(".findings.wrong")
    assert page.locator("img, script").count() == 0
    assert page.locator(".chart rect").count() > 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width
