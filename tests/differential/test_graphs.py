"""A short, seeded search. `python -m tests.differential` makes a long one."""

import os
import threading

import pytest

from tests.differential import __main__ as command
from tests.differential.cases import Case
from tests.differential.checking import Report
from tests.differential.search import search
from tests.differential.tally import Tally


@pytest.mark.parametrize("seed", range(2))
def test_generated_graphs_agree_with_numpy(seed):
    verdicts = []
    failure = search(seed, 20, lambda case, _: verdicts.append(case.run().verdict))
    assert failure is None, f"\n{failure}\n{failure.trace}"
    assert verdicts.count("clean") >= 5


def crashing_once(connection, seed, *_):
    if seed.endswith(" 0"):
        connection.send(("started", Case("the fatal graph")))
        os._exit(7)
    for name in ("one", "one", "another"):
        connection.send(("started", Case(name)))
        connection.send(("passed", (Report(operations=3, runs=1, tight=1), 0)))
    threading.Event().wait()


def test_a_long_run_reports_a_crash_and_goes_on(tmp_path):
    tally = Tally(tmp_path, "")
    command.campaign(command.parse(["--graphs", "2"]), tally, crashing_once)
    assert "2 graphs clean" in (tmp_path / "summary.txt").read_text()
    report = (tmp_path / "failure-0.py").read_text()
    assert "crashed, with status 7" in report
    assert "the fatal graph" in report
