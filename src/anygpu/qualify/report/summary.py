"""What a report means for the installed base: who is covered, and how fast each vendor is."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from anygpu.qualify.report.schema import MachineReport, QualifyReport, Result, RunTimes

SHARE_SLACK = 1e-9  # for rounding in sums

OUTCOMES = {
    "covered": "Right, with no CPU path",
    "partial": "Some nodes on the CPU",
    "cpu": "No GPU, so on the CPU",
    "unchecked": "On the GPU, but not checked",
    "wrong": "Wrong result",
    "broken": "Failed, crashed or hung",
    "untested": "Not tested",
}


@dataclass
class Latency:
    """Of one vendor's devices through one backend. The times are means, weighted by share."""

    vendor: str
    backend: str
    machines: int
    share: float
    cold_ms: float
    median_ms: float
    p99_ms: float
    slowest_ms: float  # the highest of the medians


@dataclass
class Summary:
    outcomes: dict[str, float]  # the share of each, by the keys of OUTCOMES
    backends: dict[str, float]  # the share that each backend alone would cover
    latency: list[Latency]


def _outcome(result: Result) -> str:
    if result.wrong:
        return "wrong"
    if result.status != "ran":
        return "broken"
    if result.fallbacks:
        return "partial"
    return "unchecked" if result.check is None or result.check.verdict == "unchecked" else "covered"


def outcome_of(machine: MachineReport) -> str:
    """What a user of `device="auto"` gets there."""
    for result in machine.results:
        if result.contender.default:
            return _outcome(result)
    return "cpu"


def _vendor(result: Result, machine: MachineReport) -> str:
    contender = result.contender
    if not contender.is_gpu:
        return "CPU" if contender.kind == "cpu" else "Software"
    # DirectML does not say which GPU it took, but most machines leave it no choice.
    present = {x.contender.vendor for x in machine.results if x.contender.is_gpu} - {""}
    return contender.vendor or (present.pop() if len(present) == 1 else "Unknown")


def _latency(vendor: str, backend: str, timings: Sequence[tuple[float, RunTimes]]) -> Latency:
    total = sum(share for share, _ in timings)
    return Latency(
        vendor,
        backend,
        len(timings),
        total,
        cold_ms=sum(share * x.cold_ms for share, x in timings) / total,
        median_ms=sum(share * x.median_ms for share, x in timings) / total,
        p99_ms=sum(share * x.p99_ms for share, x in timings) / total,
        slowest_ms=max(x.median_ms for _, x in timings),
    )


def summarise(report: QualifyReport) -> Summary:
    outcomes = dict.fromkeys(OUTCOMES, 0.0)
    backends: dict[str, float] = {}
    timings: dict[tuple[str, str], list[tuple[float, RunTimes]]] = defaultdict(list)
    for machine in report.machines:
        outcomes[outcome_of(machine)] += machine.share
        gpus = [x for x in machine.results if x.contender.is_gpu]
        covering = {x.contender.backend for x in gpus if _outcome(x) == "covered"}
        for backend in dict.fromkeys(x.contender.backend for x in gpus):
            backends[backend] = backends.get(backend, 0.0) + machine.share * (backend in covering)

        # A machine counts once in a row, with its default device if it has two of a vendor's.
        rows: dict[tuple[str, str], RunTimes] = {}
        for result in sorted(machine.results, key=lambda x: not x.contender.default):
            if result.sound and result.timing:
                rows.setdefault((_vendor(result, machine), result.contender.backend), result.timing)
        for row, timing in rows.items():
            timings[row].append((machine.share, timing))

    untested = 1 - sum(outcomes.values())
    outcomes["untested"] = untested if untested > SHARE_SLACK else 0.0
    latency = [_latency(*row, found) for row, found in timings.items()]
    return Summary(outcomes, backends, sorted(latency, key=lambda x: x.median_ms))
