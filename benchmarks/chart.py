"""Draws anygpu's speed beside its peers', as an SVG for both light and dark pages."""

import math

from benchmarks.results import BEST_CUDA, Figures, Result, known
from benchmarks.workloads import WIDE

PEERS = {BEST_CUDA: "Speed against best CUDA", "webgpu": "Speed against ONNX Runtime's WebGPU"}

# Middle tones, which have enough contrast against white and against black.
INK, FASTER, SLOWER = "#747e89", "#2f81d6", "#d1702a"
MOST_DRAWN = 30  # times as fast; a longer bar is cut, or it would dwarf the rest
LABELS, PANEL, LONGEST_BAR = 135, 350, 175
TOP, ROW, BAR = 52, 20, 13


def svg(results: list[Result]) -> str:
    """Return a bar for each float16 model and peer. Raises ValueError if there is none."""
    figures = Figures(results)
    rows = [x for x in WIDE if any(known(figures.ratio, x, p, "anygpu") for p in PEERS)]
    rows.sort(key=lambda name: known(figures.ratio, name, "anygpu", BEST_CUDA) or math.inf)
    if not rows:
        raise ValueError("no model has a time for both anygpu and a peer")
    peers = [p for p in PEERS if any(known(figures.time, row, p) for row in rows)]

    parts = [
        _text(LABELS - 12, _middle(number), row, 'text-anchor="end"')
        for number, row in enumerate(rows)
    ]
    for number, peer in enumerate(peers):
        parts += _panel(figures, rows, peer, LABELS + number * PANEL)
    width, height = LABELS + len(peers) * PANEL, TOP + len(rows) * ROW + 34
    caption = "Longer is faster. In brackets: anygpu's time and the peer's, in ms."
    parts.append(_text(LABELS, height - 14, caption, 'font-size="12"'))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img" '
        f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" '
        f'font-size="13" fill="{INK}">\n<title>anygpu\'s speed against its peers</title>\n'
        + "".join(f"{part}\n" for part in parts)
        + "</svg>\n"
    )


def _panel(figures: Figures, names: list[str], peer: str, left: int) -> list[str]:
    speeds = [known(figures.ratio, name, peer, "anygpu") for name in names]
    fastest = min(max(1, *(speed or 0 for speed in speeds)), MOST_DRAWN)
    unit = LONGEST_BAR / fastest
    level, bottom = left + unit, TOP + len(names) * ROW
    parts = [
        _text(left, 14, PEERS[peer], 'font-weight="bold" font-size="14"'),
        _text(level, TOP - 14, "1×", 'text-anchor="middle" font-size="12"'),
        f'<path d="M{level:.1f} {TOP - 5}V{bottom}" stroke="{INK}" stroke-dasharray="3 3"/>',
    ]
    for number, (name, speed) in enumerate(zip(names, speeds, strict=True)):
        if speed is None:
            continue
        middle, colour = _middle(number), FASTER if speed >= 1 else SLOWER
        times = f"{figures.time(name):.2f}, {figures.time(name, peer):.2f}"
        figure = f"{speed:.2f}" if speed < 10 else f"{speed:.1f}"
        label = f'<tspan font-weight="bold" fill="{colour}">{figure}×</tspan> ({times})'
        length = min(speed, fastest) * unit
        parts += [
            f'<rect x="{left}" y="{middle - BAR / 2:.1f}" width="{length:.1f}" '
            f'height="{BAR}" rx="2" fill="{colour}"/>',
            _text(left + max(length, unit) + 8, middle, label),
        ]
    return parts


def _middle(row: int) -> float:
    return TOP + (row + 0.5) * ROW


def _text(x: float, middle: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{middle + 4.5:.1f}" {attributes}>{content}</text>'
