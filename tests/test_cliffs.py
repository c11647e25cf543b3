"""The search for cliffs: its cases are valid, and it tells slow and wrong ones from the rest."""

import json

import numpy as np
import pytest

from anygpu.kernels.codegen import scalars
from anygpu.kernels.matrix import scalar
from anygpu.kernels.matrix.estimate import Counts, Pace
from benchmarks.cliffs import __main__ as command
from benchmarks.cliffs import fit, sweep
from benchmarks.cliffs.draw import Draw
from benchmarks.cliffs.families import FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_cases_are_valid_bounded_and_repeatable(family):
    for number in range(30):
        first, second = (Draw(f"{family}:{number}", 1 << 12) for _ in range(2))
        assert FAMILIES[family](first).shape == FAMILIES[family](second).shape
        assert first.words == second.words
        for name, x in first.inputs.items():
            np.testing.assert_array_equal(x, second.inputs[name])
            assert 0 < x.size <= 1 << 17


def test_every_family_is_checked_and_timed(tmp_path, capsys):
    path = tmp_path / "cliffs.json"
    assert command.main(["--cases", "1", "--elements", "512", "--json", str(path)]) == 0
    rows = json.loads(path.read_text())
    assert [row["case"] for row in rows] == [f"{family}:0" for family in FAMILIES]
    assert all(row["kernels"] and row["bytes"] and row["least_seconds"] > 0 for row in rows)
    assert "| attention | 1 |" in capsys.readouterr().out


def test_a_wrong_result_is_not_timed(device, monkeypatch):
    monkeypatch.setitem(scalars._OPERATORS, "multiply", "{} - {}")
    result, *_ = sweep._checked(device, "elementwise:0", 512)
    assert "relative error" in result.fault and np.isnan(result.seconds)


def test_only_long_cases_far_from_their_ceiling_are_cliffs():
    times = {"norm:0": (1e-3, 1e-4), "norm:1": (1e-3, 1e-5), "norm:2": (1e-3, 5e-4)}
    times |= {"norm:3": (1e-5, 1e-7), "recurrent:0": (1e-3, 1e-6)}
    results = [sweep.Result(k, "", seconds=a, least_seconds=b) for k, (a, b) in times.items()]
    listed = [line.split()[1] for line in command.report(results, 9) if line.split()[1].count(":")]
    assert listed == ["norm:1", "norm:0"]


def test_a_fit_finds_the_pace_that_made_the_times():
    tiling, true = next(iter(scalar.TILINGS)), Pace(0.9, 3.0, 0.4, 6.0)
    sizes = np.random.default_rng(0).integers(16, 4096, (40, 3)).tolist()
    counts = [Counts(1, *each, cores=64) for each in sizes]
    cases = [fit.Case(x, {str(tiling): true.time(tiling, x)}) for x in counts]
    found = fit.fitted(tiling, Pace(1, 1, 1, 1), cases)
    assert all(found.time(tiling, x) == pytest.approx(true.time(tiling, x), 0.01) for x in counts)
