"""`anygpu bench`, `profile` and `tune`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from anygpu.compiler.tuned import Tuned


@pytest.fixture
def softmax(model):
    body = '["[red]soft"] y = Softmax(x)'
    return model("(float[batch, length] x, int64[length] unused) => (float[] y)", body)


def test_bench_gives_ordered_percentiles(cli, softmax):
    result = cli("bench", softmax, "--size", "length=7", "--seconds", 0, "--device", "vulkan")
    assert result.status == 0
    assert result.err == "note: made up x [1, 7], unused [7]\n"
    figures = re.findall(r"(?m)^(Fastest|Median|90th|99th|Slowest) +([\d.]+) (m?s)$", result.out)
    times = [float(number) * (1000 if unit == "s" else 1) for _, number, unit in figures]
    assert len(times) == 5 and times == sorted(times)


def test_a_file_settles_the_sizes_of_the_other_inputs(cli, softmax):
    np.save("x.npy", np.ones((2, 5), np.float32))
    result = cli("bench", softmax, "x.npy", "--seconds", 0, "--device", "vulkan")
    assert (result.status, result.err) == (0, "note: made up unused [5]\n")


def test_profile_prints_a_table_and_writes_a_trace(cli, softmax):
    result = cli("profile", softmax, "--size", "x=30x8", "--size", "length=8", "--device", "vulkan")
    assert result.status == 0
    assert re.search(r"(?m)^rows team\d+ .*\d+% .*\[red\]soft$", result.out)
    assert re.search(r"Ceilings +copy [\d,]+ GB/s, float32 [\d.]+ TFLOP/s", result.out)
    trace = json.loads(Path("model.trace.json").read_text())
    (event,) = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    assert event["dur"] > 0
    assert (event["args"]["nodes"], event["args"]["bytes"]) == (["[red]soft"], 2 * 30 * 8 * 4)


def test_a_trace_never_replaces_the_model(cli, softmax):
    before = Path(softmax).read_bytes()
    result = cli("profile", softmax, "--size", "length=8", "--trace", softmax, "--device", "vulkan")
    assert result.status == 1 and "will not replace" in result.err
    assert Path(softmax).read_bytes() == before


def test_tune_caches_its_choices(cli, model, device, monkeypatch):
    monkeypatch.setenv("ANYGPU_CACHE_DIR", "cache")
    monkeypatch.setattr(device._queue, "tuned", Tuned(device.info))
    result = cli("tune", model("(float[8] x) => (float[8] y)", "y = Neg(x)"), "--device", "vulkan")
    assert result.status == 0 and "of 1 dispatches" in result.out
    assert [name.split()[0] for name in Tuned(device.info).known.values()] == ["elementwise"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "axis 1 of input 'x' has no fixed size: give a file, or --size length=N"),
        (["--size", "length"], "--size takes NAME=128"),
        (["--size", "length=-1"], "--size takes NAME=128"),
        (["--size", "length=2x2"], "'length' is one size"),
        (["--size", "lenght=3"], "no size or input 'lenght'"),
        (["--size", "length=3", "--size", "x=3"], "input 'x' must have shape"),
        (["--size", "length=3", "--seconds", "nan"], "--seconds must be"),
    ],
)
def test_bad_arguments_get_one_message(cli, softmax, arguments, message):
    result = cli("bench", softmax, "--device", "vulkan", *arguments)
    assert (result.status, result.out) == (1, "")
    assert message in result.err.splitlines()[-1]
