"""Draws anygpu's speed beside its peers', as an SVG for both light and dark pages."""

from benchmarks.results import BEST_CUDA, Figures, Result, known
from benchmarks.workloads import GROUPS, Workload

TITLES = {
    "resnet50": "ResNet-50, batch {batch}",
    "bert": "BERT-base, batch {batch}",
    "minilm": "MiniLM-L6, batch {batch}",
    "smollm2": "SmolLM2-135M, a token",
    "whisper": "Whisper-tiny encoder",
    "upscaler": "Upscaler to 1080p",
    "ocr": "OCR CNN, batch {batch}",
}
PEERS = {BEST_CUDA: "Speed against best CUDA", "webgpu": "Speed against ONNX Runtime's WebGPU"}

# Middle tones, which have enough contrast against white and against black.
INK, FASTER, SLOWER = "#747e89", "#2f81d6", "#d1702a"
LABELS, PANEL, LONGEST_BAR = 175, 350, 175
TOP, ROW, BAR = 52, 26, 16


def svg(results: list[Result]) -> str:
    """Return a bar for each float16 model and peer. Raises ValueError if there is none."""
    figures = Figures(results)
    models = [each for group in ("six", "decoding", "others") for each in GROUPS[group]]
    rows = [x for x in models if any(known(figures.ratio, x.name, p, "anygpu") for p in PEERS)]
    if not rows:
        raise ValueError("no model has a time for both anygpu and a peer")
    peers = [p for p in PEERS if any(known(figures.time, row.name, p) for row in rows)]

    parts = [
        _text(LABELS - 12, _middle(number), _title(row), 'text-anchor="end"')
        for number, row in enumerate(rows)
    ]
    for number, peer in enumerate(peers):
        parts += _panel(figures, [row.name for row in rows], peer, LABELS + number * PANEL)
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
    unit = LONGEST_BAR / max(1, *(speed or 0 for speed in speeds))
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
        parts += [
            f'<rect x="{left}" y="{middle - BAR / 2:.1f}" width="{speed * unit:.1f}" '
            f'height="{BAR}" rx="2" fill="{colour}"/>',
            _text(left + max(speed, 1) * unit + 8, middle, label),
        ]
    return parts


def _title(workload: Workload) -> str:
    assert workload.inference is not None
    return TITLES[workload.inference.model].format(batch=workload.inference.batch)


def _middle(row: int) -> float:
    return TOP + (row + 0.5) * ROW


def _text(x: float, middle: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{middle + 4.5:.1f}" {attributes}>{content}</text>'
