"""Turns results into Markdown tables."""

import statistics
from collections import defaultdict

from benchmarks.architectures import FIELDS
from benchmarks.contenders import CONTENDERS
from benchmarks.results import BEST_CUDA, Figures, Result, known
from benchmarks.targets import TARGETS
from benchmarks.workloads import GROUPS, HELD_OUT, WIDE, WORKLOADS

BLANK = "–"
MEAN = "geometric mean"

# The title of each table of times, and the groups of workloads in it.
TABLES = {
    "The six in float16, ms": ["six"],
    "The six in float32, ms": ["float32"],
    "Other architectures in float16, ms": [*FIELDS],
    "Other workloads, ms": ["decoding", "others", "qdq", "lengths", "scaling", "start"],
    "A training step, ms": ["training"],
    "Kernels, ms": ["matmul", "bandwidth"],
}
AVERAGED = (["six"], ["float32"])

# Each divides one contender's time by another's.
RATIOS = {
    "anygpu / best CUDA": ("anygpu", BEST_CUDA),
    "WebGPU / anygpu": ("webgpu", "anygpu"),
    "WebGPU / portable": ("webgpu", "portable"),
}
WORST = {"anygpu / best CUDA": max, "WebGPU / anygpu": min}

# Further columns, from the details of anygpu's results.
DETAILS = {
    "Dispatches (meta-commands)": "{dispatches} ({metacommands})",
    "TFLOP/s": "{tflops:.0f}",
    "GB/s": "{gb_per_s:,.0f}",
}


def markdown(results: list[Result]) -> str:
    order = {name: place for place, name in enumerate([*CONTENDERS, *WORKLOADS])}
    results = sorted(results, key=lambda x: (order[x.contender], order[x.workload]))
    tables = (_times(title, groups, results) for title, groups in TABLES.items())
    # The targets come last, so that they stay on the screen.
    parts = [*tables, _conditions(results), _notes(results), _summary(results)]
    parts.append(_targets(Figures(results)))
    return "\n\n".join(part for part in parts if part)


def ratios(results: list[Result], names: list[str], *, mean: bool) -> dict[str, dict[str, float]]:
    """Return each ratio by workload. It has a mean only if no workload is missing from it."""
    figures, columns = Figures(results), {}
    for title, pair in RATIOS.items():
        column = {name: ratio for name in names if (ratio := known(figures.ratio, name, *pair))}
        if mean and len(column) == len(names):
            column[MEAN] = statistics.geometric_mean(column.values())
        if column:
            columns[title] = column
    return columns


def _times(title: str, groups: list[str], results: list[Result]) -> str:
    names = [workload.name for group in groups for workload in GROUPS[group]]
    timed = [result for result in results if result.workload in names and result.timing]
    if not timed:
        return ""
    columns: dict[str, dict[str, str]] = defaultdict(dict)
    for result in timed:
        columns[CONTENDERS[result.contender].title][result.workload] = _cell(result)
    for heading, column in ratios(timed, names, mean=groups in AVERAGED).items():
        columns[heading] = {name: f"{ratio:.2f}" for name, ratio in column.items()}
    for result in timed:
        for heading, template in DETAILS.items():
            text = known(template.format_map, result.details)
            if text and result.contender == "anygpu" and not result.wrong:
                columns[heading][result.workload] = text

    rows = [
        [
            _label(name),
            *(column.get(name, "" if name == MEAN else BLANK) for column in columns.values()),
        ]
        for name in (*names, MEAN)
        if any(name in column for column in columns.values())
    ]
    return _table([title, *columns], rows, numbers=True)


def _label(name: str) -> str:
    return f"{name} (held out)" if name in HELD_OUT else name


def _summary(results: list[Result]) -> str:
    """Unlike a target's, these means are over whichever rows were measured, and say how many."""
    sets = {"All": WIDE, "Not held out": [x for x in WIDE if x not in HELD_OUT]}
    rows = []
    for title, names in (sets | {"Held out": HELD_OUT}).items():
        columns = ratios(results, names, mean=False)
        for heading, worst_of in WORST.items():
            if column := columns.get(heading):
                mean = statistics.geometric_mean(column.values())
                worst = worst_of(column, key=column.__getitem__)
                count = f"{len(column)} of {len(names)}"
                rows.append([title, heading, count, f"{mean:.2f}", f"{column[worst]:.2f}, {worst}"])
    headings = ["Models in float16", "Ratio", "Rows", "Geometric mean", "Worst"]
    return _table(headings, rows, numbers=False) if rows else ""


def _cell(result: Result) -> str:
    if (time := result.milliseconds) is None:
        return "**WRONG**"
    return f"{time:.3f}" if time < 1 else f"{time:.2f}" if time < 100 else f"{time:,.0f}"


def _targets(figures: Figures) -> str:
    rows = []
    for measure, target, judge in TARGETS:
        if verdict := known(judge, figures):
            rows.append([measure, target, verdict[0], "met" if verdict[1] else "**missed**"])
        else:
            rows.append([measure, target, BLANK, "not measured"])
    return _table(["Measure", "Target", "Figure", "Verdict"], rows, numbers=False)


def _table(headings: list[str], rows: list[list[str]], *, numbers: bool) -> str:
    """`numbers` aligns all columns but the first to the right."""
    first, *widths = (max(3, *map(len, cells)) for cells in zip(headings, *rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + (":" if numbers else "-") for width in widths)]
    pad = str.rjust if numbers else str.ljust
    padded = ([x.ljust(first), *map(pad, cells, widths)] for x, *cells in (headings, rule, *rows))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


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
            facts.append(f"{sum(x.details['cpu_nodes'] for x in measured)} nodes on the CPU")
        facts.append(f"largest error {max(each.error or 0 for each in measured):.1e}")
        lines.append(f"- {CONTENDERS[name].title}: {', '.join(facts)}")
    return "\n".join(lines)


def _notes(results: list[Result]) -> str:
    notes = defaultdict(list)
    for result in results:
        title = CONTENDERS[result.contender].title
        if result.wrong:
            note = f"**WRONG RESULT**: error {result.error:.1e}, over {result.tolerance:.0e}"
            notes[title, note].append(result.workload)
        if result.note:
            notes[title, result.note].append(result.workload)
    lines = [f"- {title} ({', '.join(names)}): {note}" for (title, note), names in notes.items()]
    return "\n".join(["Notes:", *lines]) if lines else ""
