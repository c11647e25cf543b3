"""The words for a result, which the terminal and the page share."""

from anygpu.qualify.report.schema import Difference, Result
from anygpu.qualify.report.summary import Latency

_MOST_NAMES = 6
_CAUSES = {
    "node": "It is wrong on operands that the reference was given too",
    "fusion": "It is wrong only when fused with its neighbours",
    "accumulation": "No node is wrong by itself: rounding adds up, and passes the limit here",
    "tie": "No node is wrong by itself: rounding tips a near tie here",
}
HEADINGS = ("Result", "On CPU", "Cold start", "Median", "99th", "Ratio", "Host", "Device")
LATENCY_HEADINGS = ("Machines", "Share", "Cold start", "Median", "99th", "Slowest")


def milliseconds(time: float) -> str:
    if time >= 1000:
        return f"{time / 1000:,.2f} s"
    return f"{time:.{3 if time < 1 else 2 if time < 10 else 1 if time < 100 else 0}f} ms"


def percent(share: float) -> str:
    """Nearly all is never rounded to all, nor a few to none."""
    value = min(max(share * 100, 0.1), 99.9) if 1e-9 < share < 1 - 1e-9 else share * 100
    return f"{value:.1f}".removesuffix(".0") + "%"


def _mebibytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 2**20:,.0f} MiB"


def _some(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def state(result: Result) -> str:
    checked = result.check is not None and (result.wrong or result.status == "ran")
    return result.check.verdict if result.check and checked else result.status


def cells(result: Result) -> list[str]:
    """One for each of HEADINGS."""
    timing, memory, fallbacks = result.timing, result.memory, result.fallbacks
    on_cpu = "-" if fallbacks is None else str(len(fallbacks) or "none")
    times = (timing.cold_ms, timing.median_ms, timing.p99_ms) if timing else ()
    return [
        state(result),
        "all" if result.contender.kind == "cpu" else on_cpu,
        *([milliseconds(x) for x in times] or "---"),
        f"{timing.ratio:,.2f}×" if timing and timing.ratio else "-",
        _mebibytes(memory.host_bytes if memory else None),
        _mebibytes(memory.device_bytes if memory else None),
    ]


def latency_cells(row: Latency) -> list[str]:
    """One for each of LATENCY_HEADINGS."""
    times = (row.cold_ms, row.median_ms, row.p99_ms, row.slowest_ms)
    return [str(row.machines), percent(row.share), *map(milliseconds, times)]


def _difference(found: Difference) -> list[str]:
    lines = [
        f"First node that differs: {found.node} ({found.op}); {found.detail}",
        _CAUSES[found.cause],
    ]
    if found.kernel:
        kind = "meta-command" if found.metacommand else "portable kernel"
        others = [name for name in found.fused if name != found.node]
        lines.append(
            f"Computed by the {kind} {found.kernel}" + f", with {_some(others)}" * bool(others)
        )
    return lines


def findings(result: Result) -> list[str]:
    """All that the figures do not say."""
    lines = [result.error] if result.error else []
    if check := result.check:
        lines.append(check.detail)
        lines += _difference(check.difference) if check.difference else []
        if check.portable_right is not None and result.wrong:
            lines.append(
                "Portable kernels alone are right: use metacommands=False on this driver"
                if check.portable_right
                else "Portable kernels alone are wrong"
            )
    reasons: dict[tuple[str, str], list[str]] = {}
    for fallback in result.fallbacks or ():
        reasons.setdefault((fallback.op, fallback.reason), []).append(fallback.node)
    lines += [f"{op} on the CPU ({_some(nodes)}): {why}" for (op, why), nodes in reasons.items()]
    return [line[:1].upper() + line[1:] for line in (*lines, *result.notes)]
