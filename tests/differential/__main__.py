"""Check generated graphs in several processes, until there are enough or the time is up."""

import argparse
import itertools
import math
import multiprocessing
import multiprocessing.connection
import os
import sys
import time
from pathlib import Path

from tests import tested
from tests.differential.search import Failure
from tests.differential.tally import Tally
from tests.differential.worker import work

_CONTEXT = multiprocessing.get_context("spawn")
_PLANNED_SHARE = 0.93  # of the time, in which to reach the number of graphs
_SECONDS_BETWEEN_REPORTS = 30
_MOST_IDLE_DEATHS = 3  # of processes that had not yet begun a graph


class Worker:
    def __init__(self, target, seed, *others):
        self.connection, other = _CONTEXT.Pipe(duplex=False)
        arguments = (other, seed, *others)
        self.process = _CONTEXT.Process(target=target, args=arguments, daemon=True)
        self.process.start()
        other.close()
        self.case, self._failure, self._heard = None, None, time.monotonic()

    def attend(self, tally, patience):
        """Takes its messages. Returns False once it has died or hung, which is a failure."""
        try:
            while self.connection.poll():
                self._take(tally, *self.connection.recv())
            if time.monotonic() - self._heard < patience:
                return True
            message = f"The process hung for {patience} seconds."
        except (EOFError, OSError):
            self.process.join()
            message = f"The process crashed, with status {self.process.exitcode}."
        self.end()
        tally.failed(Failure(message, self.case.source if self.case else "", ""))
        return False

    def _take(self, tally, kind, content):
        self._heard = time.monotonic()
        if kind == "started":
            self.case = content
        elif kind == "passed":
            report, tally.cpu_seconds[self.process.pid] = content
            tally.passed(self.case, report)
        else:
            self._failure = tally.failed(content, self._failure if kind == "shrunk" else None)

    def end(self):
        self.process.kill()
        self.process.join()


def campaign(options, tally, target=work):
    seeds, idle_deaths = (f"{options.seed} {number}" for number in itertools.count()), 0
    is_behind = _CONTEXT.RawValue("b", False)
    arguments = (is_behind, options.siblings, options.shrink)
    workers = [Worker(target, next(seeds), *arguments) for _ in range(options.jobs)]
    reported = start = time.monotonic()
    try:
        while len(tally.graphs["clean"]) < options.graphs and idle_deaths < _MOST_IDLE_DEATHS:
            multiprocessing.connection.wait([x.connection for x in workers], 0.5)
            for place, worker in enumerate(workers):
                if not worker.attend(tally, options.patience):
                    idle_deaths += worker.case is None
                    workers[place] = Worker(target, next(seeds), *arguments)
            if (now := time.monotonic()) > start + options.seconds:
                break
            due = options.graphs * (now - start) / (options.seconds * _PLANNED_SHARE)
            is_behind.value = options.hurry and len(tally.graphs["clean"]) < due
            if now > reported + _SECONDS_BETWEEN_REPORTS:
                reported = now
                tally.save()
                print(tally.progress(), flush=True)
    finally:
        print(tally.save(), end="", flush=True)
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.join()


def parse(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.differential", description=__doc__)
    add = parser.add_argument
    add("--graphs", type=int, default=1000, help="stop at this many clean ones")
    add("--seconds", type=float, default=math.inf, help="or after this long")
    add("--seed", type=int, default=0)
    add("--jobs", type=int, default=1)
    add("--device", default=tested.name())
    add("--siblings", type=int, default=1, help="graphs from each recipe, which differ in sizes")
    add("--hurry", action="store_true", help="take more siblings while the graphs lag the time")
    add("--shrink", type=float, default=30, help="seconds to spend on shrinking each failure")
    add("--patience", type=float, default=180, help="seconds after which a graph counts as hung")
    add("--out", type=Path, default=Path(".cache/differential"), help="for summary and failures")
    return parser.parse_args(arguments)


def main():
    options = parse()
    os.environ[tested.VARIABLE] = options.device
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    os.environ.setdefault("GALLIVM_PERF", "nopt")
    tally = Tally(options.out, " ".join(["python -m tests.differential", *sys.argv[1:]]))
    campaign(options, tally)
    return 1 if tally.failures else 0


if __name__ == "__main__":
    sys.exit(main())
