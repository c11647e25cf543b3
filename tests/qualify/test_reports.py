"""Storing and merging reports, and refusing bad ones. version-1.json must never change."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from anygpu.errors import InputError
from anygpu.qualify.report import storage
from anygpu.qualify.report.privacy import Scrubber
from anygpu.qualify.report.summary import summarise

VERSION_1 = Path(__file__).with_name("version-1.json")


def save(name, machine=0, **changes):
    """One machine of the fixture, as `qualify` would have written it."""
    stored = json.loads(VERSION_1.read_text())
    stored["machines"] = [stored["machines"][machine] | {"share": 1}]
    Path(name).write_text(json.dumps(stored | changes))


def refusal(result):
    assert result.status == 1
    return result.err.splitlines()[-1]


def test_version_1_opens():
    summary = summarise(storage.read(VERSION_1))
    shares = {"covered": 0.4, "partial": 0.2, "cpu": 0.1, "wrong": 0.15, "broken": 0.05}
    assert summary.outcomes == pytest.approx(shares | {"unchecked": 0, "untested": 0.1})
    assert summary.backends == pytest.approx({"vulkan": 0.4, "ort-cuda": 0, "ort-directml": 0.15})
    medians = {x.vendor: x.median_ms for x in summary.latency}
    assert medians["NVIDIA"] == pytest.approx((0.3 * 1 + 0.1 * 5) / 0.4)
    # Its result on Vulkan was wrong.
    assert [x.backend for x in summary.latency if x.vendor == "AMD"] == ["ort-directml"]


def test_merging_weighs_by_share(cli):
    for number, name in enumerate(["a.json", "b=c.json", "d.json"]):
        save(name, number)
    result = cli("merge", "a.json=10", "b=c.json=30%", "d.json=40", "--json", "all.json")
    assert result.status == 0
    assert "no CPU path: 40%" in result.out and "Not tested: 20%" in result.out
    assert summarise(storage.read(Path("all.json"))).latency[0].median_ms == pytest.approx(4)

    save("wrong.json", 3)
    assert cli("merge", "all.json=40", "wrong.json=60", "--json", "more.json").status == 3
    shares = [x.share for x in storage.read(Path("more.json")).machines]
    assert shares == pytest.approx([0.05, 0.15, 0.2, 0.6])
    assert "no CPU path: 50%" in cli("merge", "a.json", "d.json").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.json=60 b.json=50", "add up to 110%"),
        ("a.json=0.6 b.json=0.4", "shares are percentages"),
        ("a.json=60 b.json", "b.json has no share"),
        *((f"a.json={x}", "must be a percentage") for x in ("0", "-5", "nan", "inf", "half", "")),
        ("a.json=10 ./a.json=10", "given twice"),
        ("missing.json", "cannot read the report missing.json"),
        ("a.json b.json --json a.json", "would overwrite a.json"),
    ],
)
def test_bad_arguments_to_merge(cli, arguments, message):
    save("a.json")
    save("b.json")
    assert message in refusal(cli("merge", *arguments.split()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "format version 2, and this anygpu reads up to 1"),
        ({"version": "1"}, "version must be a whole number"),
        ({"format": "other"}, "not a report"),
        ({"model": {"name": "example.onnx", "sha256": "f00", "nodes": 1}}, "different model"),
        ({"precision": "fp16"}, "different precision"),
        ({"inputs": []}, "different size of inputs"),
        ({"machines": []}, "no machines"),
        ({"machines": [{}]}, "missing required field `label` - at `$.machines[0]`"),
        ({"machines": [3]}, "got `int` - at `$.machines[0]`"),
    ],
)
def test_reports_that_do_not_fit(cli, changes, message):
    save("a.json")
    save("b.json", **changes)
    assert message in refusal(cli("merge", "a.json", "b.json"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"median_ms": 1.0', '"median_ms": NaN', "results[0].timing.median_ms"),
        ('"share": 1', '"share": 1.5', "add up to at most 1"),
        ('"status": "ran"', '"status": "fine"', "'fine' - at `$.machines[0].results[0].status`"),
        ('"timing"', '"renamed"', "lacks timing"),
        ("}", "", "is damaged, or is not JSON"),
    ],
)
def test_damaged_reports(cli, old, new, message):
    save(path := Path("a.json"))
    path.write_text(path.read_text().replace(old, new, 1))
    assert message in refusal(cli("merge", path))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.onnx", "does not exist"),
        ("x.npy", "not an ONNX model"),
        ("model.onnx", "--size n=N"),
        ("model.onnx x.npy --json model.onnx", "would overwrite"),
        ("model.onnx x=x.npy --html ./x.npy", "would overwrite"),
        ("model.onnx x.npy --json r --html r", "both name"),
        ("model.onnx x.npy --json nowhere/r.json", "no folder"),
        ("model.onnx x.npy --json .", "is a folder"),
        ("model.onnx x.npy --timeout 0", "--timeout"),
        ("model.onnx x.npy --json r.json", "must be float32, but is float64"),
    ],
)
def test_bad_arguments_to_qualify(cli, model, arguments, message):
    model("(float[n] x) => (float[n] y) { y = Relu(x) }")
    np.save("x.npy", np.ones(3))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in refusal(cli("qualify", *arguments.split()))
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_failed_write_keeps_the_earlier_report(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "report.json").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space"):
        storage.write(path, "later")
    assert path.read_text() == "earlier" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("message", "clean"),
    [
        ("cannot open /srv/team/libx.so: no such file", "cannot open libx.so: no such file"),
        (r"in 'C:\Users\Ada Lovelace\nets\a.onnx' now", "in 'a.onnx' now"),
        (r"at \\server\share\a.dll", "at a.dll"),
        ("ada on desk-7 said so", "USER on HOST said so"),
        ("node '/head/MatMul' and/or 1/2", "node '/head/MatMul' and/or 1/2"),
        ("/head/MatMul reads /srv/a.bin", "/head/MatMul reads a.bin"),
    ],
)
def test_messages_lose_what_is_private(monkeypatch, message, clean):
    monkeypatch.setattr("getpass.getuser", lambda: "ada")
    monkeypatch.setattr("platform.node", lambda: "desk-7.example.org")
    assert Scrubber([], {"/head/MatMul"})(message) == clean
