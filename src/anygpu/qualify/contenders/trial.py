"""Puts one contender through its paces, and keeps what was learnt if it then breaks."""

import functools
import math
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anygpu.qualify.contenders.runner import ContenderRunner, RunResult
from anygpu.qualify.contenders.search import FaultSearch
from anygpu.qualify.isolation import Failure, Isolated
from anygpu.qualify.reference.cases import Case
from anygpu.qualify.reference.matching import Match, Tolerance, Values, is_float, worst
from anygpu.qualify.reference.oracles import Oracles
from anygpu.qualify.reference.rewrites import INTEGER_PRODUCTS
from anygpu.qualify.reference.subject import Subject
from anygpu.qualify.report.schema import Contender, Correctness, Result, RunTimes

# Where anygpu and the drivers that we know of keep what they have compiled.
_CACHES = (
    "ANYGPU_CACHE_DIR",
    "MESA_SHADER_CACHE_DIR",
    "__GL_SHADER_DISK_CACHE_PATH",
    "AMD_VK_PIPELINE_CACHE_PATH",
    "CUDA_CACHE_PATH",
)
_SATURATION = (
    "its int8 products saturate on x86 processors without VNNI: quantise the weights to uint8, "
    "or with reduce_range"
)
_RANKS = ("unchecked", "right", "wrong")
_FEWEST_RUNS = 3
_LONGEST_BURST = 1.0  # seconds, so that a long measurement is not taken for a hang


@dataclass(frozen=True)
class Conditions:
    subject: Subject
    oracles: Oracles
    cases: Sequence[Case]
    precision: str
    seconds: float
    timeout: float
    variables: Mapping[str, str]


class _WrongResult(NamedTuple):
    check: Correctness
    case: Case
    run: RunResult
    errors: dict[str, float]  # of the wrong outputs


def _is_plausible(actual: object, expected: object) -> Match:
    """Of random numbers, which no two runtimes share."""
    if not isinstance(actual, np.ndarray) or not isinstance(expected, np.ndarray):
        return Match(True, 0.0, "is random", conclusive=False)
    if actual.dtype != expected.dtype or actual.shape != expected.shape:
        return Match(False, math.inf, "is random, but has another type or shape")
    if is_float(actual) and np.isfinite(expected).all() and not np.isfinite(actual).all():
        return Match(False, math.inf, "is random, but not finite")
    return Match(True, 0.0, "is random, so only its type and shape were checked", conclusive=False)


class ContenderTrial:
    def __init__(self, contender: Contender, conditions: Conditions) -> None:
        self._contender, self._given, self._subject = contender, conditions, conditions.subject
        self._result = Result(contender, "ran")
        self._doing = "loading and first running the model"
        self._folder = Path(tempfile.mkdtemp(dir=self._subject.folder))
        narrows = contender.id == "ort-tensorrt" or (
            contender.runtime == "anygpu" and contender.kind != "cpu"
        )
        half = self._subject.half or (narrows and conditions.precision == "fp16")
        self._tolerance = Tolerance(half, self._subject.dynamic)
        if conditions.precision == "fp16" and not narrows:
            self._result.notes.append("it ran in the model's own precision")

        variables = dict.fromkeys(_CACHES, str(self._folder)) | dict(conditions.variables)
        variables["NVIDIA_TF32_OVERRIDE"] = "0"  # or float32 would have 10 bits of precision
        make = functools.partial(ContenderRunner, contender, conditions.precision)
        self._worker = Isolated(make, self._folder, conditions.timeout, variables, self._compiled)
        self._mismatches: list[_WrongResult] = []

    def _compiled(self) -> int:
        """A large model can take minutes to compile, but the cache grows meanwhile."""
        return sum(len(files) for _, _, files in os.walk(self._folder))

    def run(self) -> Result:
        result = self._result
        with self._worker:
            try:
                self._measure()
            except Failure as failure:
                result.status, result.error = failure.status, f"while {self._doing}: {failure}"
                if failure.status == "unavailable":
                    result.error = f"{failure}. {self._worker.last_words()}".strip()
            self._diagnose()
        return result

    def _measure(self) -> None:
        result, call, path = self._result, self._worker.call, self._subject.path
        timed, *others = self._given.cases
        cold, first, notes = call(ContenderRunner.start, path, timed.feeds)
        result.notes += notes
        if self._contender.runtime == "anygpu" or not self._contender.is_gpu:
            result.fallbacks = first.fallbacks
        self._check(timed, first)

        self._doing = "timing the model"
        self._repeat(first, self._given.seconds / 2, 1)  # an idle GPU lowers its clock
        times = self._repeat(first, self._given.seconds, _FEWEST_RUNS)
        median, p99 = map(float, np.percentile(times, (50, 99)))
        result.timing = RunTimes(cold * 1000, median * 1000, p99 * 1000, len(times))
        result.memory = call(ContenderRunner.memory)

        self._doing = "running other inputs"
        for case in others:
            run = call(ContenderRunner.run, case.feeds)
            if result.fallbacks is not None:  # they may have taken another branch
                result.fallbacks += [x for x in run.fallbacks if x not in result.fallbacks]
            self._check(case, run)
        if result.fallbacks is None:
            self._doing = "profiling"
            result.fallbacks = call(
                ContenderRunner.profiled_fallbacks, path, self._folder / "profile"
            )

    def _repeat(self, first: RunResult, seconds: float, fewest: int) -> list[float]:
        times: list[float] = []
        deviation, furthest = 0.0, None
        tolerance = None if self._subject.random else self._tolerance
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 or len(times) < fewest:
            burst = min(left, _LONGEST_BURST, self._given.timeout / 2)
            timed = self._worker.call(ContenderRunner.repeat, burst, tolerance)
            times += timed.seconds
            if timed.deviation > deviation:
                deviation, furthest = timed.deviation, timed.outputs
        if furthest is not None:
            self._check(self._given.cases[0], first._replace(outputs=furthest), "in a later run, ")
        return times

    def _run_once(self, path: Path, feeds: Values, metacommands: bool = True) -> RunResult:
        return self._worker.call(ContenderRunner.run_once, path, feeds, metacommands)

    def _matches(self, case: Case, outputs: Values, metacommands: bool = True) -> dict[str, Match]:
        subject, oracles = self._subject, self._given.oracles
        assert case.expected is not None
        expected, drawn, loose = case.expected, {}, {}
        if subject.random:
            # The reference is given the contender's random numbers.
            copy = subject.copy([*subject.outputs, *subject.random])
            outputs = self._run_once(copy, case.feeds, metacommands).outputs
            drawn = {x: outputs[x] for x in subject.random if isinstance(outputs[x], np.ndarray)}
            try:
                expected = oracles.run(case.feeds, subject.outputs, drawn)
            except Failure:
                unknown = Match(True, 0.0, "is random, and the reference cannot follow it", False)
                return dict.fromkeys(subject.outputs, unknown)
            random = [name for name in subject.random if name in expected]
            loose = {name: _is_plausible(outputs[name], expected.pop(name)) for name in random}
        matches = self._tolerance.compare_all(outputs, expected)
        return oracles.settle(self._tolerance, outputs, matches, case.feeds, drawn) | loose

    def _check(self, case: Case, run: RunResult, when: str = "") -> None:
        if case.expected is None:
            self._record(Correctness("unchecked", "no reference can run the model"))
            return
        matches = self._matches(case, run.outputs)
        name, match = worst({k: x for k, x in matches.items() if x.conclusive} or matches)
        check = Correctness(
            "right" if match.conclusive else "unchecked", f"{when}output {name!r} {match.detail}"
        )
        if match.conclusive and math.isfinite(match.error):
            check.error = match.error
        if not match.good:
            check.verdict = "wrong"
            errors = {output: x.error for output, x in matches.items() if not x.good}
            self._mismatches.append(_WrongResult(check, case, run, errors))
        self._record(check)

    def _record(self, check: Correctness) -> None:
        """The result keeps the worst verdict."""
        checks = filter(None, (self._result.check, check))
        self._result.check = max(checks, key=lambda x: (_RANKS.index(x.verdict), x.error or 0))

    def _diagnose(self) -> None:
        """One run's tie does not excuse the next run."""
        for mismatch in sorted(self._mismatches, key=lambda x: -max(x.errors.values())):
            check, case, run, errors = mismatch
            self._result.check = check
            subject, oracles = self._subject, self._given.oracles
            search = FaultSearch(
                subject, oracles, self._tolerance, case.feeds, run, errors, self._run_once
            )
            try:
                check.difference = search.first_difference()
                if check.difference is None:
                    self._result.notes.append("the fault did not recur, so no node can be named")
            except Failure as failure:
                self._result.notes.append(f"the search for the node was cut short: {failure}")
            if check.difference is None or check.difference.cause != "tie":
                check.portable_right = self._is_portable_right(case, run)
                op = check.difference.op if check.difference else None
                if self._contender.id == "ort-cpu" and op in INTEGER_PRODUCTS:
                    self._result.notes.append(_SATURATION)
                return
            check.verdict = "rounding"

    def _is_portable_right(self, case: Case, run: RunResult) -> bool | None:
        if not run.dispatches:
            return None
        if not any(x.metacommand for x in run.dispatches):
            return False
        try:
            portable = self._run_once(self._subject.path, case.feeds, False).outputs
            return worst(self._matches(case, portable, False))[1].good
        except Failure as failure:
            self._result.notes.append(f"portable kernels alone did not run: {failure}")
            return None
