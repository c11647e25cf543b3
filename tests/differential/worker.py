"""A process of a long run. It checks graphs until it is ended, and tells of each."""

import faulthandler
import itertools
import time
import warnings

import anygpu
from tests.differential.search import search

_BATCH = 1000  # recipes in one search


def work(connection, seed, siblings, shrink_seconds):
    faulthandler.enable()
    warnings.simplefilter("error", anygpu.FallbackWarning)
    seen = set()

    def run(case, is_shrinking):
        if case.graph in seen and not is_shrinking:
            return
        seen.add(case.graph)
        connection.send(("started", case))
        report = case.run()
        if not is_shrinking:
            connection.send(("passed", (report, time.process_time())))

    for batch in itertools.count():
        failure = search(
            f"{seed} {batch}",
            _BATCH,
            run,
            siblings=siblings,
            shrink_seconds=shrink_seconds,
            found=lambda failure: connection.send(("failed", failure)),
        )
        if failure:
            connection.send(("shrunk", failure))
