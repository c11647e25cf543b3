"""Exports the differential tests' graphs, and holds what C computes against their bounds.

python -m tests.export.graphs [--graphs 1000] [--seed 0]
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

import numpy as np

import anygpu
from anygpu.export import profiles, project
from anygpu.export.explore import block_of
from anygpu.export.points import Points
from anygpu.export.program import Port, Program
from anygpu.runtime.program import Mismatch
from tests.differential import cases, checking
from tests.export.driving import Driver, Failure, built

BATCH = 20
_PROFILES = {"full": ["float16"], "bound": ["int64"], "floor": ["floor"]}


class Graph:
    """Made by a generated program, in place of its `check`."""

    def __init__(self, build, runs=({},), *, mask="full", precision="model", hinted=False, **_):
        self.subject = checking._Subject(build, runs[0] if hinted else None, mask, {}, precision)
        self.runs, self._precision = [*filter(self._takes, runs)], precision
        self.profiles = profiles.named(_PROFILES.get(mask, ["addresses"]))

    def _takes(self, lengths):
        try:
            self.subject.expect(lengths, 0)
        except anygpu.InputError:
            return False
        return True

    def program(self):
        subject = self.subject
        graph, bindings = subject.graph, [*map(subject.operands.bindings, self.runs)]
        columns = {symbol: np.array([x[symbol] for x in bindings]) for symbol in bindings[0]}
        block, traced = block_of(graph, subject.outputs, Points(columns, len(bindings)))
        traced.precision = self._precision
        inputs = [Port(name, name, x.dtype, x.shape) for name, x in graph.inputs.items()]
        outputs = [Port(name, name, x.dtype) for name, x in subject.outputs.items()]
        return Program(inputs, outputs, block, {block.stages[0]: traced})

    def check(self, session):
        subject = self.subject
        for number, lengths in enumerate(self.runs):
            subject.expect(lengths, number)
            subject._compare(session.like(subject._arrays, subject._expected))


def generated(seed):
    draw = random.Random(seed)
    while True:
        recipe = draw.randbytes(61), [draw.randbytes(61) for _ in range(draw.randint(2, 6))]
        if case := cases.case_of(recipe):
            try:
                exec(
                    case.source.replace("report = check(", "report = Graph("),
                    names := {"Graph": Graph},
                )
            except (anygpu.InputError, Mismatch):  # it is not valid for these sizes
                continue
            values = (
                *names["report"].subject.graph.inputs.values(),
                *names["report"].subject.outputs.values(),
            )
            if names["report"].runs and all(x.rank <= 8 for x in values):
                yield case, names["report"]


def faults(folder, graphs, count, cache=None):
    """Of the next `count` that a GPU can take."""
    taken = {}
    while len(taken) < count:
        case, graph = next(graphs)
        try:
            project.add(folder, name := f"graph{len(taken)}", graph.program(), graph.profiles)
        except anygpu.UnsupportedError:
            continue
        taken[name] = case, graph
    found = []
    with Driver(built(folder)) as driver:
        for name, (case, graph) in taken.items():
            try:
                graph.check(session := driver.open(name, cache=cache or folder / "cache"))
                session.close()
            except (Failure, checking.WrongResult) as error:
                found.append(f"# {error}\n{case.source}")
    return found


def main():
    parser = argparse.ArgumentParser("python -m tests.export.graphs", description=__doc__)
    parser.add_argument("--graphs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options, failed = parser.parse_args(), 0
    graphs = generated(options.seed)
    with tempfile.TemporaryDirectory() as cache:
        for done in range(BATCH, options.graphs + BATCH, BATCH):
            with tempfile.TemporaryDirectory() as folder:
                found = faults(Path(folder), graphs, BATCH, cache)
            print(*found, f"{done} graphs, {(failed := failed + len(found))} wrong", flush=True)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
