"""A process of a long run. It checks graphs until it is ended, and tells of each."""

import faulthandler
import itertools
import time
import warnings

import anygpu
from tests.differential.checking import Report, WrongResult
from tests.differential.search import search
from tests.targets import vkd3d

_BATCH = 1000  # recipes in one search
_MOST_SIBLINGS = 128
# In a hurry, a recipe's siblings go on while they keep to this allowance, in CPU-seconds.
_FOR_THEIR_SHADERS, _FOR_EACH_SIBLING = 2.0, 0.08


def work(connection, seed, is_behind, siblings, shrink_seconds):
    """While the run `is_behind` its time, it takes only recipes with cheap siblings, and many."""
    faulthandler.enable()
    warnings.simplefilter("error", anygpu.FallbackWarning)
    seen, allowance = set(), 0

    def check(case):
        connection.send(("started", case))
        try:
            with vkd3d.known_limits(WrongResult):
                return case.run()
        except vkd3d.Limit as limit:
            return Report(refusal=str(limit))

    def run(case, is_shrinking):
        nonlocal allowance
        if is_shrinking:
            check(case)
            return False
        is_first, hurries = case.sibling == 0, is_behind.value
        if is_first and (case.graph in seen or (hurries and not case.has_cheap_siblings)):
            return False
        if case.graph not in seen:
            seen.add(case.graph)
            report = check(case)
            connection.send(("passed", (report, time.process_time())))
            if is_first and report.verdict != "clean":
                return False
            allowance = time.process_time() + _FOR_THEIR_SHADERS if is_first else allowance
            allowance += _FOR_EACH_SIBLING
        if hurries and case.has_cheap_siblings:
            return case.sibling + 1 < _MOST_SIBLINGS and time.process_time() < allowance
        return case.sibling + 1 < siblings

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
