"""Has Hypothesis look for a failing graph, and shrink it."""

import itertools
import time
import traceback
from typing import NamedTuple

import hypothesis
from hypothesis import HealthCheck, Phase

from tests.differential.cases import case_of, recipes


class Failure(NamedTuple):
    message: str
    source: str
    trace: str

    def __str__(self):
        comment = "".join(f"# {line}\n" for line in self.message.splitlines())
        return f"{comment}\n{self.source}"


class _Stop(BaseException):
    """Ends a search at once. Hypothesis would take an Exception for a failure."""


def _failure(error, case):
    notes = getattr(error, "__notes__", [])
    source = notes.pop() if case is None and notes else case.source if case else ""
    message = "\n".join([f"{type(error).__name__}: {error}", *notes])
    return Failure(message, source, "".join(traceback.format_exception(error)))


def search(seed, count, run, *, shrink_seconds=60.0, found=lambda failure: None):
    """Calls `run` on the cases of `count` recipes, and returns the smallest that fails, or None.

    `run` is also told whether it is helping to shrink a failure. It returns True to be given a
    further sibling.
    """
    failures, shrinking = [], {}

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=(Phase.generate, Phase.shrink),
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(recipes)
    def attempt(recipe):
        if shrinking and time.monotonic() > shrinking["end"]:
            raise _Stop
        for sibling in [shrinking["sibling"]] if shrinking else itertools.count():
            case = None
            try:
                if not (case := case_of(recipe, sibling)) or not run(case, bool(shrinking)):
                    return
            except Exception as error:
                failures.append(_failure(error, case))
                if not shrinking:
                    shrinking.update(end=time.monotonic() + shrink_seconds, sibling=sibling)
                    found(failures[0])
                raise

    try:
        attempt()
    except _Stop:
        pass
    except Exception:
        if not failures:
            raise
    return min(failures, key=lambda failure: len(failure.source), default=None)
