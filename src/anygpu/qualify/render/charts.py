"""Charts in SVG. Their labels are HTML beside them, so that they stay legible at any width."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from anygpu.qualify.render.markup import Markup, tag
from anygpu.qualify.render.wording import percent
from anygpu.qualify.report.summary import OUTCOMES

_MOST_TICKS = 5
_SHORTEST_MS = 1e-4
_UNITS = ((1000, "s"), (1, "ms"), (0.001, "µs"))


class Bar(NamedTuple):
    label: str
    text: str
    value: float
    reach: float = 0  # a paler bar goes on to here
    style: str = "accent"


def _along(fraction: float) -> str:
    return f"{fraction * 100:.2f}%"


def _rectangle(start: float, width: float, style: str, title: str = "") -> Markup:
    hint = [tag("title", title)] if title else []
    return tag("rect", *hint, x=_along(start), width=_along(width), height="100%", class_=style)


def _row(label: str, text: str, *shapes: Markup) -> list[Markup]:
    return [
        tag("span", label, class_="label"),
        tag("svg", *shapes, role="img", aria_label=f"{label}: {text}"),
        tag("span", text, class_="value"),
    ]


def coverage(outcomes: Mapping[str, float]) -> Markup:
    start, parts, keys = 0.0, [], []
    for outcome, share in outcomes.items():
        if share:
            parts.append(_rectangle(start, share, outcome, OUTCOMES[outcome]))
            keys.append(
                tag("li", tag("i", class_=outcome), tag("b", percent(share)), OUTCOMES[outcome])
            )
            start += share
    stack = tag("svg", *parts, class_="stack", role="img", aria_label="Coverage")
    return tag("div", stack, tag("ul", *keys, class_="legend"))


def shares(found: Mapping[str, float]) -> Markup:
    rows = (
        _row(name, percent(x), _rectangle(0, 1, "untested"), _rectangle(0, x, "covered"))
        for name, x in found.items()
    )
    return tag("div", *(cell for row in rows for cell in row), class_="chart")


def _tick(power: int) -> str:
    size, unit = next((x for x in _UNITS if 10.0**power >= x[0]), _UNITS[-1])
    return f"{10.0**power / size:g} {unit}"


def times(bars: Sequence[Bar]) -> Markup:
    """In milliseconds, on a logarithmic axis: a software driver can be 1,000 times as slow."""

    def power(time: float) -> float:
        return math.log10(min(max(time, _SHORTEST_MS), 1e12))

    low = math.floor(min(power(x.value) for x in bars) - 0.1)
    high = math.ceil(max(power(max(x.value, x.reach)) for x in bars))

    def place(exponent: float) -> float:
        return (exponent - low) / (high - low)

    ticks = range(low, high + 1, math.ceil((high - low + 1) / _MOST_TICKS))
    grid = [tag("line", x1=_along(place(x)), x2=_along(place(x)), y2="100%") for x in ticks]
    cells = []
    for bar in bars:
        pale = _rectangle(0, place(power(max(bar.value, bar.reach))), f"{bar.style} pale")
        solid = _rectangle(0, place(power(bar.value)), bar.style)
        cells += _row(bar.label, bar.text, *grid, pale, solid)
    anchors = {low: "start", high: "end"}
    labels = (
        tag("text", _tick(x), x=_along(place(x)), y=12, text_anchor=anchors.get(x, "middle"))
        for x in ticks
    )
    return tag("div", *cells, tag("svg", *labels, class_="axis"), class_="chart")
