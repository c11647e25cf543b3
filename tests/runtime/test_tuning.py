"""The profiler's accounts, and the tuner's choices under a clock that the test controls."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

import anygpu
from anygpu.backends import cache
from anygpu.compiler.tuned import Tuned
from anygpu.kernels.rows import rows
from anygpu.runtime.profiling.capture import Trial
from tests.checking import assert_close, random

SOFTMAX = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18]>
    test (float[n, 40] x) => (float[n, 40] y) { [soft] y = Softmax(x) }
""")
X = {"x": random(6, 40)}


@pytest.fixture
def tuned(device, tmp_path, monkeypatch):
    """Gives the choices that a new process would find."""
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(device._queue, "tuned", Tuned(device.info))
    monkeypatch.setattr(rows, "_TEAMS", (1, 4, 16))
    return lambda: Tuned(device.info).known


def favour(monkeypatch, name, *, seconds=0.5, whole=None):
    """Every other kernel seems to trial a second."""
    each = Trial.each

    def times(trial, _):
        each(trial, 0)
        return [seconds if step.info.kernel == name else 1 for step in trial.steps]

    monkeypatch.setattr(Trial, "each", times)
    monkeypatch.setattr(Trial, "whole", whole or (lambda trial, _: sum(times(trial, 0))))


def kernel_of(session, inputs=X):
    result = session.run(inputs)["y"]
    assert_close(result, anygpu.Session(SOFTMAX, "cpu").run(inputs)["y"])
    (dispatch,) = session.report().dispatches
    return dispatch.kernel


def test_the_fastest_kernel_is_kept_for_like_sizes(device, tuned, monkeypatch):
    session, rounds = anygpu.Session(SOFTMAX, device), []
    usual, large = kernel_of(session), {"x": random(2000, 40)}
    assert usual != "rows team1" and not tuned()

    favour(monkeypatch, "rows team1")
    session.tune(X, progress=lambda *counts: rounds.append(counts))
    assert rounds == [(0, 3), (1, 3), (2, 3), (3, 3)]
    assert list(tuned().values()) == ["rows team1"]
    assert kernel_of(session) == "rows team1"
    assert kernel_of(anygpu.Session(SOFTMAX, device), {"x": random(9, 40)}) == "rows team1"
    session.prepare({"x": large["x"].shape})
    assert kernel_of(session, large) == usual


@pytest.mark.parametrize(
    "clock",
    [
        {"seconds": 0.99},
        {"whole": lambda trial, _: 1 + (trial.steps[0].info.kernel == "rows team1")},
    ],
    ids=["within the noise", "slower in a whole run"],
)
def test_a_doubtful_gain_is_not_taken(device, tuned, monkeypatch, clock):
    favour(monkeypatch, "rows team1", **clock)
    session = anygpu.Session(SOFTMAX, device)
    session.tune(X)
    assert kernel_of(session) != "rows team1"


def test_a_fast_kernel_with_wrong_results_is_not_taken(device, tuned, monkeypatch):
    build = rows._build

    def faulty(problem, reduction, width, team):
        (launch,) = build(problem, reduction, width, team)
        source = launch.shader.source.replace("= 1 / team_sum", f"= {1 + (team == 1)} / team_sum")
        return [replace(launch, shader=replace(launch.shader, source=source))]

    monkeypatch.setattr(rows, "_build", faulty)
    favour(monkeypatch, "rows team1")
    session = anygpu.Session(SOFTMAX, device)
    session.tune(X)
    assert kernel_of(session) != "rows team1"


def test_a_choice_that_is_no_longer_on_offer_is_ignored(device, tuned, monkeypatch):
    favour(monkeypatch, "rows team1")
    anygpu.Session(SOFTMAX, device).tune(X)
    stale = json.dumps(dict.fromkeys(tuned(), "rows retired")).encode()
    cache.store("tuning", device._queue.tuned._key, stale)
    monkeypatch.setattr(device._queue, "tuned", Tuned(device.info))
    assert kernel_of(anygpu.Session(SOFTMAX, device)).startswith("rows team")


def test_a_profile_counts_what_each_dispatch_does(device):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        test (int32[8] ids, float[500, 16] table, float[16, 24] w) => (float[8, 24] y) {
            [look] rows = Gather(table, ids)
            [multiply] product = MatMul(rows, w)
            [negate] y = Neg(product)
        }
    """)
    inputs = {"ids": np.arange(8, dtype=np.int32), "table": random(500, 16), "w": random(16, 24)}
    look, multiply = anygpu.Session(model, device).profile(inputs)
    assert (look.nodes, look.bytes) == (("look",), 4 * (8 + 2 * 8 * 16))
    assert multiply.nodes == ("multiply", "negate")
    assert multiply.flops == 8 * 24 * (2 * 16 + 1)
    assert multiply.bytes == 4 * (8 * 16 + 16 * 24 + 8 * 24)
    assert look.seconds > 0 and multiply.seconds > 0


@pytest.mark.parametrize("method", ["profile", "tune"])
def test_the_cpu_has_no_kernels_to_time(method):
    with pytest.raises(anygpu.UnsupportedError, match="device is the CPU"):
        getattr(anygpu.Session(SOFTMAX, "cpu"), method)(X)
