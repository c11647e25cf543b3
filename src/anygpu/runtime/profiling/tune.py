"""Times the candidates for each kernel of a program, and keeps the fastest.

Round n runs the whole program with every kernel's nth candidate. So each is timed with the caches
as a real run leaves them, and one recording serves all the program's problems.
"""

import collections
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from anygpu.compiler.work import signature
from anygpu.errors import CompileError, UnsupportedError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.runtime.profiling.capture import Capture, Trial

# Candidates that are tried of a problem's first implementation, and of each further one.
_MOST_OF_FIRST, _MOST_OF_OTHERS = 12, 3
_HEAT_SECONDS = 0.03
_HEATS = 2  # a disturbance is unlikely to strike one candidate in both
_NOISE = 0.02
_TOLERANCE = 2e-2


def _agree(result: Array, expected: Array) -> bool:
    """Another order of summing may move a rounded or chosen integer, but not many."""
    if expected.dtype not in dtypes.FLOATS:
        return bool(np.count_nonzero(result != expected) <= 0.25 * expected.size)
    result, expected = (
        np.nan_to_num(x.astype(float), posinf=0, neginf=0) for x in (result, expected)
    )
    return bool(np.linalg.norm(result - expected) <= _TOLERANCE * np.linalg.norm(expected))


class Contest:
    """`times` has the seconds of each candidate so far, by the signature of its problem."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        lowering = capture.lowering({})
        self.signatures = [
            signature(problem, lowering.options.metacommands) for _, problem in lowering.problems
        ]
        self.entrants: dict[str, list[str]] = {}
        for key, (_, problem) in dict(zip(self.signatures, lowering.problems, strict=True)).items():
            families = itertools.groupby(lowering.candidates(problem), key=lambda c: c[0])
            self.entrants[key] = [
                name
                for number, (_, family) in enumerate(families)
                for _, name, _ in itertools.islice(
                    family, _MOST_OF_OTHERS if number else _MOST_OF_FIRST
                )
            ]
        self.rounds = max(map(len, self.entrants.values()), default=0)
        self.times: dict[str, dict[str, float]] = collections.defaultdict(dict)
        self.trials: list[Trial] = []
        self._expected: list[Array] | None = None

    def enter(self, number: int) -> None:
        """Compile a round, and admit it if its results are those of the first."""
        choices = {key: names[number] for key, names in self.entrants.items() if names[number:]}
        try:
            trial = Trial(self._capture, choices)
        except (CompileError, UnsupportedError):
            if number == 0:
                raise
            return
        trial.whole(0)
        results = [tensor.numpy() for tensor in self._capture.outputs.values()]
        self._expected = self._expected or results
        if all(map(_agree, results, self._expected)):
            self.trials.append(trial)

    def race(self) -> None:
        """Time the rounds back to back, so that the clock stays up."""
        self.trials[0].warm_up()
        for trial in self.trials * _HEATS:
            totals = collections.defaultdict[tuple[str, str], float](float)
            for step, time in zip(trial.steps, trial.each(_HEAT_SECONDS), strict=True):
                totals[self.signatures[step.problem], step.info.kernel] += time
            for (key, name), total in totals.items():
                self.times[key][name] = min(total, self.times[key].get(name, total))

    def winners(self) -> Mapping[str, str]:
        """The first candidate stays unless another is clearly faster, alone and in a whole run."""
        usual = {key: names[0] for key, names in self.entrants.items()}
        chosen = dict(usual)
        for key, times in self.times.items():
            fastest = min(times, key=times.__getitem__)
            if times[fastest] < times.get(usual[key], 0) * (1 - _NOISE):
                chosen[key] = fastest
        if chosen == usual:
            return usual
        before, after = self.trials[0], Trial(self._capture, chosen)
        before.warm_up()
        heats = [[trial.whole(_HEAT_SECONDS) for trial in (before, after)] for _ in range(_HEATS)]
        old, new = np.min(heats, axis=0)
        return chosen if new < old else usual


def tune(captures: Sequence[Capture], progress: Callable[[int, int], None]) -> None:
    contests = [Contest(capture) for capture in captures]
    done, total = 0, sum(contest.rounds for contest in contests)
    progress(done, total)
    for capture, contest in zip(captures, contests, strict=True):
        for number in range(contest.rounds):
            contest.enter(number)
            progress(done := done + 1, total)
        if contest.trials:
            contest.race()
            capture.queue.tuned.add(contest.winners())
            contest.trials.clear()
