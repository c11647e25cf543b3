"""A profile as a table, and as a trace in the JSON format that Perfetto reads."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from anygpu import DispatchTime
from anygpu.cli import console
from anygpu.runtime.profiling.ceilings import Ceilings

# Drivers name their statistics as they like.
_STATISTICS = {"Registers": r"^(register count|vgprs)$", "Shared": r"shared memory|^lds"}
_TEXT_COLUMNS = ("Kernel", "Nodes")
_WIDEST_NODES = 60


def _shares(dispatch: DispatchTime, limits: Ceilings) -> tuple[float, float]:
    """Of the device's arithmetic, and of its bandwidth. Caches can take the second beyond 1."""
    seconds = dispatch.seconds or float("inf")
    rate = limits.rates[dispatch.operands]
    return dispatch.flops / seconds / rate, dispatch.bytes / seconds / limits.bandwidth


def _row(dispatch: DispatchTime, limits: Ceilings) -> dict[str, str]:
    arithmetic, bandwidth = _shares(dispatch, limits)
    row = {
        "Kernel": dispatch.kernel,
        "µs": f"{dispatch.seconds * 1e6:,.1f}",
        "MFLOP": f"{dispatch.flops / 1e6:,.1f}",
        "of peak": f"{arithmetic:.0%}",
        "MB": f"{dispatch.bytes / 1e6:,.2f}",
        "of copy": f"{bandwidth:.0%}",
    }
    for title, pattern in _STATISTICS.items():
        found = (x for name, x in dispatch.statistics.items() if re.search(pattern, name.lower()))
        row[title] = next((f"{figure:,.0f}" for figure in found), "")
    nodes = ", ".join(dispatch.nodes)
    return row | {"Nodes": nodes if len(nodes) <= _WIDEST_NODES else f"{nodes[:_WIDEST_NODES]}..."}


def table(dispatches: Sequence[DispatchTime], limits: Ceilings) -> Iterator[str]:
    rows = [_row(dispatch, limits) for dispatch in dispatches]
    titles = dict.fromkeys(title for row in rows for title in row if any(r[title] for r in rows))
    widths = {title: max(len(title), *(len(row[title]) for row in rows)) for title in titles}
    for row in [{title: title for title in titles}, *rows]:
        cells = (f"{row[t]:{'<' if t in _TEXT_COLUMNS else '>'}{widths[t]}}" for t in titles)
        yield "  ".join(cells)

    families = Counter[str]()
    for dispatch in dispatches:
        families[dispatch.kernel.split()[0]] += round(dispatch.seconds * 1e9)
    total = families.total()
    yield ""
    yield f"Total     {console.duration(total / 1e9)} in {len(rows)} dispatches, one at a time"
    if total:
        yield "Kernels   " + ", ".join(f"{k} {x / total:.0%}" for k, x in families.most_common())
    rates = (f"{name} {rate / 1e12:.3g} TFLOP/s" for name, rate in sorted(limits.rates.items()))
    yield f"Ceilings  copy {limits.bandwidth / 1e9:,.0f} GB/s, {', '.join(rates)}"


def trace(dispatches: Sequence[DispatchTime], limits: Ceilings, device: str) -> str:
    track = {"pid": 1, "tid": 1}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "args": {"name": device}, **track},
        {"ph": "M", "name": "thread_name", "args": {"name": "dispatches"}, **track},
    ]
    now = 0.0
    for dispatch in dispatches:
        arithmetic, bandwidth = _shares(dispatch, limits)
        shares = {"of peak arithmetic": arithmetic, "of copy bandwidth": bandwidth}
        details = {
            "nodes": dispatch.nodes,
            "flops": dispatch.flops,
            "bytes": dispatch.bytes,
            **shares,
            **dispatch.statistics,
        }
        span = {"ph": "X", "ts": now, "dur": dispatch.seconds * 1e6, **track}
        category = "metacommand" if dispatch.metacommand else "portable"
        events.append({"name": dispatch.kernel, "cat": category, "args": details, **span})
        events.append({"ph": "C", "name": "share", "ts": now, "args": shares, **track})
        now += dispatch.seconds * 1e6
    other = {"version": 1, "ceilings": limits._asdict()}
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns", "otherData": other})
