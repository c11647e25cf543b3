"""A report as one HTML page that needs no other file and runs no script."""

import importlib.resources
from collections.abc import Iterable, Sequence

from anygpu.qualify.render import charts, wording
from anygpu.qualify.render.charts import Bar
from anygpu.qualify.render.markup import Markup, tag
from anygpu.qualify.render.wording import milliseconds, percent
from anygpu.qualify.report.schema import MachineReport, QualifyReport, Result
from anygpu.qualify.report.summary import OUTCOMES, Summary, outcome_of, summarise

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_LATENCY = "The bar is the median, and its pale end the 99th percentile. The axis is logarithmic."


def _soft(*parts: str) -> Markup:
    return tag("p", " · ".join(filter(None, parts)), class_="soft")


def _table(headings: Sequence[str], rows: Iterable[tuple[str, str, Sequence[str]]]) -> Markup:
    """A row is a name, small print under it, and cells."""
    body = (
        tag(
            "tr",
            tag("th", name, tag("small", print_), scope="row"),
            *(tag("td", x, data_label=y) for x, y in zip(cells, headings[1:], strict=True)),
        )
        for name, print_, cells in rows
    )
    head = tag("tr", *(tag("th", heading, scope="col") for heading in headings))
    return tag("table", tag("thead", head), tag("tbody", *body))


def _header(report: QualifyReport) -> Markup:
    model = report.model
    inputs = (f"{x.name}: {x.dtype} {x.shape}{', made up' * x.made_up}" for x in report.inputs)
    return tag(
        "header",
        _soft("anygpu qualify"),
        tag("h1", model.name),
        _soft(
            f"{model.nodes:,} nodes",
            f"precision: {report.precision}",
            f"SHA-256 {model.sha256[:12]}",
            *inputs,
        ),
    )


def _alarms(report: QualifyReport) -> list[Markup]:
    lines = []
    for machine in report.machines:
        for result in (x for x in machine.results if x.wrong or x.broken):
            found = result.check.difference if result.check else None
            where = f", first at {found.node} ({found.op})" if found else ""
            what = f"is wrong{where}" if result.wrong else result.status
            lines.append(tag("p", tag("b", machine.label), f": {result.contender.id} {what}"))
    return [tag("section", tag("h2", "Faults"), *lines, class_="alarm")] if lines else []


def _coverage(summary: Summary) -> Markup:
    covered = tag("b", percent(summary.outcomes["covered"]))
    parts = [
        tag("p", covered, "of the installed base is covered without a CPU path", class_="headline"),
        charts.coverage(summary.outcomes),
    ]
    if len(summary.backends) > 1:
        parts += [tag("h3", "Covered by each backend alone"), charts.shares(summary.backends)]
    return tag("section", *parts, id="coverage")


def _vendors(summary: Summary) -> Markup:
    bars = [
        Bar(f"{x.vendor}, {x.backend}", milliseconds(x.median_ms), x.median_ms, x.p99_ms)
        for x in summary.latency
    ]
    rows = ((x.vendor, x.backend, wording.latency_cells(x)) for x in summary.latency)
    return tag(
        "section",
        tag("h2", "Latency by vendor"),
        _soft(f"Means weighted by share, without wrong results. {_LATENCY}"),
        charts.times(bars),
        _table(["Vendor", *wording.LATENCY_HEADINGS], rows),
        id="vendors",
    )


def _result_row(result: Result) -> tuple[str, str, list[str]]:
    contender = result.contender
    state, *figures = wording.cells(result)
    about = ", ".join(filter(None, (contender.name, contender.driver)))
    name = contender.id + " (default)" * contender.default
    return name, about, [tag("span", state, class_=f"badge {state}"), *figures]


def _charts(results: Sequence[Result]) -> list[Markup]:
    latency, cold = [], []
    for result in results:
        if x := result.timing:
            name = result.contender.id
            style = "wrong" if result.wrong else "accent" if result.contender.is_gpu else "cpu"
            latency.append(Bar(name, milliseconds(x.median_ms), x.median_ms, x.p99_ms, style))
            cold.append(Bar(name, milliseconds(x.cold_ms), x.cold_ms, style=style))
    if not latency:
        return []
    return [
        tag("h3", "Latency"),
        _soft(_LATENCY),
        charts.times(latency),
        tag("h3", "Cold start"),
        charts.times(cold),
    ]


def _machine(machine: MachineReport, merged: bool) -> Markup:
    outcome = outcome_of(machine)
    findings = (
        tag(
            "div",
            tag("b", result.contender.id),
            *(tag("p", line) for line in wording.findings(result)),
            class_=f"findings {wording.state(result)}",
        )
        for result in machine.results
    )
    badge = tag("span", OUTCOMES[outcome], class_=f"badge {outcome}")
    return tag(
        "section",
        tag("h2", machine.label, " ", badge),
        _soft(
            f"{percent(machine.share)} of the installed base" * merged,
            machine.system,
            machine.date,
            f"anygpu {machine.anygpu}",
            f"reference: {machine.reference}",
        ),
        _table(["Contender", *wording.HEADINGS], map(_result_row, machine.results)),
        *findings,
        *(tag("p", f"Note: {note}", class_="findings partial") for note in machine.notes),
        *([] if merged else _charts(machine.results)),
        class_="machine",
    )


def to_html(report: QualifyReport) -> str:
    summary = summarise(report)
    merged = len(report.machines) > 1 or summary.outcomes["untested"] > 0
    style = (
        importlib.resources.files("anygpu.qualify.render").joinpath("page.css").read_text("utf-8")
    )
    title = tag("title", f"{report.model.name}: anygpu qualify")
    body = tag(
        "body",
        _header(report),
        *([_coverage(summary)] if merged else []),
        *_alarms(report),
        *([_vendors(summary)] if merged and summary.latency else []),
        *(_machine(machine, merged) for machine in report.machines),
    )
    head = tag("head", _HEAD, title, tag("style", Markup(style)))
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"
