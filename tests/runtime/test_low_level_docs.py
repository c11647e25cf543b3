"""Runs the examples and the documentation of the low-level API."""

import runpy

import pytest

from tests import tested
from tests.docs import ROOT, run_page


def example(name):
    return runpy.run_path(str(ROOT / "examples" / name))["main"]


@pytest.mark.parametrize("spec", [tested.name(), "cpu"])
def test_explicit_commands(spec, capsys):
    example("explicit_commands.py")(spec)
    assert capsys.readouterr().out.count("as NumPy gives") == 3


def test_custom_kernel(gpu_or_cpu):
    report = example("custom_kernel.py")(gpu_or_cpu).report()
    assert (report.device, report.fallbacks) == (gpu_or_cpu.info.id, [])
    ran = "custom manhattan" in [dispatch.kernel for dispatch in report.dispatches]
    assert ran == (report.device != "cpu")


@pytest.mark.parametrize("spec", [tested.name(), "cpu"])
@pytest.mark.parametrize("page", ["low-level-api.md", "custom-kernels.md"])
def test_the_code_in_the_docs(page, spec, monkeypatch):
    monkeypatch.setenv("ANYGPU_DEVICE", spec)
    run_page(page)
