"""Turns results into a Markdown table."""

import math
import statistics
from collections import defaultdict

from benchmarks.contenders import CONTENDERS
from benchmarks.models import TOLERANCE
from benchmarks.results import Result
from benchmarks.workloads import GROUPS, WORKLOADS

BLANK = "–"
MEAN = "geometric mean"

# Each divides one contender's time by another's.
RATIOS = {
    "WebGPU / anygpu": ("webgpu", "anygpu"),
    "WebGPU / portable": ("webgpu", "portable"),
    "Eager / anygpu": ("eager", "anygpu"),
    "anygpu / best CUDA": ("anygpu", "best CUDA"),
}


def ratios(results: list[Result]) -> dict[str, dict[str, float]]:
    """Return each ratio by model workload, with a mean only if no workload is missing from it."""
    times: dict[str, dict[str, float]] = {result.workload: {} for result in _models(results)}
    for result in _models(results):
        if (time := result.milliseconds) is not None:
            row = times[result.workload]
            row[result.contender] = time
            if CONTENDERS[result.contender].cuda:
                row["best CUDA"] = min(time, row.get("best CUDA", math.inf))
    columns = {}
    for title, (over, under) in RATIOS.items():
        column = {
            name: row[over] / row[under] for name, row in times.items() if {over, under} <= set(row)
        }
        if column and len(column) == len(times):
            column[MEAN] = statistics.geometric_mean(column.values())
        if column:
            columns[title] = column
    return columns


def markdown(results: list[Result]) -> str:
    tables = (
        _table([x for x in _models(results) if WORKLOADS[x.workload] in group])
        for group in GROUPS.values()
    )
    parts = [*tables, _matmul(results), _conditions(results), _notes(results)]
    return "\n\n".join(part for part in parts if part)


def _models(results: list[Result]) -> list[Result]:
    return [result for result in results if WORKLOADS[result.workload].inference]


def _table(results: list[Result]) -> str:
    if not results:
        return ""
    columns: dict[str, dict[str, str]] = defaultdict(dict)
    for result in results:
        columns[CONTENDERS[result.contender].title][result.workload] = _cell(
            result, result.milliseconds, ".2f"
        )
    for title, column in ratios(results).items():
        columns[title] = {name: f"{ratio:.2f}" for name, ratio in column.items()}
    for result in results:
        if "dispatches" in result.details:
            counts = "{dispatches} ({metacommands})".format_map(result.details)
            columns["Dispatches (meta-commands)"][result.workload] = counts

    names = list(dict.fromkeys(result.workload for result in results))
    rows = [["Model-batch, ms", *columns]]
    rows += [[name, *(column.get(name, BLANK) for column in columns.values())] for name in names]
    if any(MEAN in column for column in columns.values()):
        rows.append([MEAN, *(column.get(MEAN, "") for column in columns.values())])

    first, *widths = (max(3, *map(len, cells)) for cells in zip(*rows, strict=True))
    rows.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    padded = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


def _cell(result: Result, figure: float | None, style: str) -> str:
    if result.wrong:
        return "**WRONG**"
    return BLANK if figure is None else format(figure, style)


def _matmul(results: list[Result]) -> str:
    workload = WORKLOADS["matmul"]
    products = {result.contender: result for result in results if result.workload == workload.name}
    if not products:
        return ""
    figures = ", ".join(
        f"{CONTENDERS[name].title} {_cell(result, result.details.get('tflops'), '.1f')}"
        for name, result in products.items()
    )
    line = f"float16 {workload.shape[0]}³ matmul, TFLOP/s: {figures}"
    times = {name: result.milliseconds for name, result in products.items()}
    if (ours := times.get("anygpu")) and (cublas := times.get("eager")):
        line += f" ({cublas / ours:.2f} of cuBLAS)"
    return line


def _conditions(results: list[Result]) -> str:
    by_contender = defaultdict(list)
    for result in results:
        if result.timing is not None:
            by_contender[result.contender].append(result)
    lines = []
    for name, measured in by_contender.items():
        details = measured[0].details
        facts = [details[key] for key in ("device", "api", "driver") if key in details]
        if clocks := [mhz for each in measured if each.timing for mhz in each.timing.clocks_mhz]:
            facts.append(f"GPU clock {min(clocks)} to {max(clocks)} MHz")
        if "cpu_nodes" in details:
            facts.append(f"{sum(each.details['cpu_nodes'] for each in measured)} nodes on the CPU")
        facts.append(f"largest error {max(each.error or 0 for each in measured):.1e}")
        lines.append(f"- {CONTENDERS[name].title}: {', '.join(facts)}")
    return "\n".join(lines)


def _notes(results: list[Result]) -> str:
    notes = defaultdict(list)
    for result in results:
        title = CONTENDERS[result.contender].title
        if result.wrong:
            note = f"**WRONG RESULT**: relative error {result.error:.1e}, over {TOLERANCE:.0e}"
            notes[title, note].append(result.workload)
        if result.note:
            notes[title, result.note].append(result.workload)
    lines = [f"- {title} ({', '.join(names)}): {note}" for (title, note), names in notes.items()]
    return "\n".join(["Notes:", *lines]) if lines else ""
