"""Runs many entries in processes, and reports on them."""

import collections
import dataclasses
import fnmatch
import functools
import json
import time

import torch

from tests.pytorch.opinfo import checks, entries, workers
from tests.pytorch.opinfo.checks import Outcome

GOAL = 90  # per cent
DIRECTIONS = ("forward", "backward")
# These take the longest, so they start first and are split between workers.
_SLOW = (
    "*pool*",
    "*conv*",
    "*attention*",
    "*norm*",
    "*grid_sample*",
    "masked.*",
    "*cross_entropy*",
)
_SHARES = 4


def _matches(name, patterns):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _run_task(options, task):
    name, share, shares = task
    torch.set_num_threads(1)
    dtype, start = getattr(torch, options.dtype), time.monotonic()
    outcomes = checks.check(
        entries.entries(dtype)[name],
        dtype,
        options.samples,
        options.seed,
        slice(share, None, shares),
        options.verbose,
    )
    return outcomes, time.monotonic() - start


def _tasks(names, jobs):
    slow = [name for name in names if _matches(name, _SLOW)]
    shares = min(jobs, _SHARES)
    tasks = [(name, share, shares) for name in slow for share in range(shares)]
    return tasks + [(name, 0, 1) for name in names if name not in slow]


def _print_entry(name, outcomes):
    for direction, outcome in outcomes.items():
        if outcome.state not in ("absent", "passed"):
            aside = " (excluded)" if name in entries.excluded() else ""
            print(f"{name}{aside}, {direction}, {outcome}", flush=True)


def _summarise(results):
    """Print the figures, and say whether they meet the goal."""
    met = True
    for direction in DIRECTIONS:
        counted, others = collections.Counter(), collections.Counter()
        for name, outcomes in results.items():
            if (state := outcomes[direction].state) != "absent":
                (others if name in entries.excluded() else counted)[state] += 1
        share = 100 * counted["passed"] / counted.total() if counted else 100
        print(
            f"{direction}: {share:.1f}% pass with no fallback, {counted['passed']} of "
            f"{counted.total()}; counted {dict(counted)}; excluded {dict(others)}"
        )
        met = met and share >= GOAL and not {"wrong", "crashed"} & {*counted, *others}
    return met


def run(options, deadline):
    """The exit status."""
    names = [
        name
        for name in entries.entries(getattr(torch, options.dtype))
        if _matches(name, options.names or ["*"]) and not _matches(name, options.skip)
    ]
    if not names:
        raise SystemExit(f"no entry for {options.dtype} matches {' '.join(options.names)}")
    tasks = _tasks(names, options.jobs)
    left, seconds = collections.Counter(name for name, *_ in tasks), collections.Counter()
    results = {name: {direction: Outcome() for direction in DIRECTIONS} for name in names}
    function = functools.partial(_run_task, options)
    for (name, *_), result in workers.spread(function, tasks, options.jobs, deadline):
        if isinstance(result, workers.Died):
            result = dict.fromkeys(DIRECTIONS, Outcome("crashed", str(result))), 0
        for direction, outcome in result[0].items():
            results[name][direction].add(outcome)
        seconds[name] += result[1]
        left[name] -= 1
        if not left[name]:
            _print_entry(name, results[name])

    unfinished = [name for name in names if left[name]]
    results = {name: outcomes for name, outcomes in results.items() if not left[name]}
    if absent := [name for name, x in results.items() if x["forward"].state == "absent"]:
        print("The CPU runs no sample of:", *absent)
    if unfinished:
        print(f"The deadline left {len(unfinished)} unfinished:", *unfinished)
    if options.json:
        rows = {
            name: {"seconds": round(seconds[name], 2), "excluded": name in entries.excluded()}
            | {direction: dataclasses.asdict(x) for direction, x in outcomes.items()}
            for name, outcomes in results.items()
        }
        report = {"torch": torch.__version__, "dtype": options.dtype, "unfinished": unfinished}
        options.json.write_text(json.dumps(report | {"entries": rows}, indent=1))
    return 0 if _summarise(results) and not unfinished else 1
