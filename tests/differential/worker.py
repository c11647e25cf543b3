"""A process of a long run. It checks graphs until it is ended, and tells of each."""

import faulthandler
import itertools
import time
import warnings

import anygpu
from tests.differential.search import search

_MOST_SIBLINGS = 64
_BATCH = 1000  # recipes in one search


def work(connection, seed, is_behind, siblings, shrink_seconds):
    """While the run `is_behind` its time, it takes all the cheap siblings that a recipe has."""
    faulthandler.enable()
    warnings.simplefilter("error", anygpu.FallbackWarning)
    seen = set()

    def run(case, is_shrinking):
        is_clean = False
        if is_shrinking or case.graph not in seen:
            seen.add(case.graph)
            connection.send(("started", case))
            report = case.run()
            is_clean = report.verdict == "clean"
            if not is_shrinking:
                connection.send(("passed", (report, time.process_time())))
        hurried = _MOST_SIBLINGS if case.has_cheap_siblings else 1
        wanted = hurried if is_behind.value else siblings
        return (is_clean or case.sibling > 0) and case.sibling + 1 < wanted

    for batch in itertools.count():
        failure = search(
            f"{seed} {batch}",
            _BATCH,
            run,
            shrink_seconds=shrink_seconds,
            found=lambda failure: connection.send(("failed", failure)),
        )
        if failure:
            connection.send(("shrunk", failure))
