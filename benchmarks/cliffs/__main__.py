"""Sweep each family of kernels over drawn cases, and list those farthest from their ceiling."""

import argparse
import collections
import json
import math
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import anygpu
from benchmarks import hardware
from benchmarks.cliffs.families import FAMILIES, SERIAL
from benchmarks.cliffs.sweep import Result, sweep

LONG_SECONDS = 50e-6  # a shorter case cannot lose much
CLIFF = 0.25  # of the ceiling


def _is_cliff(result: Result) -> bool:
    return result.seconds > LONG_SECONDS and result.share < CLIFF and result.family not in SERIAL


def report(results: Sequence[Result], listed: int) -> Iterator[str]:
    timed = [result for result in results if not result.fault]
    yield "| Family | Cases | Cliffs | Median of the ceiling | Worst |\n|---|--:|--:|--:|--:|"
    for family in dict.fromkeys(result.family for result in timed):
        own = [result for result in timed if result.family == family]
        shares, cliffs = [result.share for result in own], sum(map(_is_cliff, own))
        figures = f"{statistics.median(shares):.0%} | {min(shares):.1%}"
        yield f"| {family} | {len(own)} | {cliffs} | {figures} |"

    yield "\n| Case | Of the ceiling | µs | What | Kernels |\n|---|--:|--:|---|---|"
    for result in sorted(filter(_is_cliff, timed), key=lambda x: x.share)[:listed]:
        counts = collections.Counter(result.kernels).items()
        kernels = ", ".join(name if n == 1 else f"{n}× {name}" for name, n in counts)
        figures = f"{result.share:.1%} | {result.seconds * 1e6:,.0f}"
        yield f"| {result.case} | {figures} | {result.description} | {kernels} |"
    yield from (f"\n{x.case} ({x.description}) failed: {x.fault}" for x in results if x.fault)


def _case(text: str) -> str:
    if text.partition(":")[0] not in FAMILIES:
        raise argparse.ArgumentTypeError(f"the families are {', '.join(FAMILIES)}")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.cliffs", description=__doc__)
    add = parser.add_argument
    add("only", nargs="*", type=_case, help="families, or cases such as norm:7; by default all")
    add("--cases", type=int, default=20, help="of each family")
    add("--first", type=int, default=0, help="the first case's number; others give fresh cases")
    add("--elements", type=int, default=1 << 25, help="about the most that an operand has")
    add("--seconds", type=float, default=math.inf, help="after which no case is begun")
    add("--listed", type=int, default=30, help="how many of the worst to list")
    add("--processes", type=int, default=hardware.cores(), help="that load cases at once")
    add("--device", default="vulkan")
    add("--json", type=Path, help="write every case's figures to this file")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    device, deadline = anygpu.Device(options.device), time.monotonic() + options.seconds
    numbers = range(options.first, options.first + options.cases)
    # The families take turns, so that a sweep that is cut short has seen them all.
    cases = (x if ":" in x else f"{x}:{n}" for n in numbers for x in options.only or FAMILIES)
    distinct = list(dict.fromkeys(cases))
    results = list(sweep(device, distinct, options.elements, options.processes, deadline))
    print(f"{device.info.name}\n", *report(results, options.listed), sep="\n")
    if options.json:
        options.json.write_text(json.dumps([x._asdict() for x in results], indent=1))
    return int(any(result.fault for result in results))


if __name__ == "__main__":
    sys.exit(main())
