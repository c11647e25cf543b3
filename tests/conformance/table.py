"""Writes docs/reference/operators.md: `python -m tests.conformance.table`.

It runs nothing, since the tests hold the suite's results to the list of remaining cases.
"""

import re
import textwrap
from collections import defaultdict

import onnx

from anygpu.onnx import formatting
from anygpu.onnx.registry import OPERATORS
from anygpu.onnx.support import LOOPS
from tests.conformance.suite import ROOT, VERSION, cases, remaining

PATH = ROOT / "docs/reference/operators.md"
WITH_VERSION = "With onnx {}.{},".format(*VERSION)
OLDEST_OPSET = 7
MARKER = "<!-- The rest is written by `python -m tests.conformance.table`. -->"


def _operator_of(name):
    """An expanded case spells its operator out in others, and counts for the one it stands for."""
    plain = re.sub(r"_expanded(_ver\d+)?$", "", name)
    nodes = cases().get(plain, cases()[name]).model.graph.node
    node = next((node for node in nodes if node.op_type != "Constant"), nodes[0])
    return node.domain, node.op_type


def _paragraph(text):
    return [textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False), ""]


def _names(names):
    return ", ".join(f"`{name}`" for name in names)


def generated():
    tested, reasons = defaultdict(list), defaultdict(list)
    for name in sorted(cases()):
        tested[_operator_of(name)].append(name not in remaining())
        if name in remaining():
            reasons[remaining()[name]].append(name)
    since = {name: min(entry.since for entry in entries) for name, entries in OPERATORS.items()}
    since |= dict.fromkeys([*LOOPS, ("", "If")], 1)

    listed = sorted(reasons.items(), key=lambda item: item[0].kind)
    total = len(cases())
    passed = total - sum(map(len, reasons.values()))
    lines = ["## Results", ""]
    lines += _paragraph(f"{WITH_VERSION} {passed:,} of {total:,} pass: {passed / total:.1%}.")
    lines += ["| Kind | Reason | Remaining cases |", "|---|---|---|"]
    lines += [f"| {x.kind} | {x.reason} | {_names(names)} |" for x, names in listed]

    schemas = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        schemas[schema.domain, schema.name].append(schema.since_version)
    lines += ["", "## Operators on the GPU", ""]
    lines += _paragraph("Each is implemented from the opset shown up to the newest.")
    lines += ["| Operator | From opset | Cases that pass |", "|---|---|---|"]
    for key in sorted(since.keys() & schemas.keys()):
        count = f"{sum(tested[key])} of {len(tested[key])}" if tested[key] else "no case"
        first = max(since[key], min(schemas[key]), 1 if key[0] else OLDEST_OPSET)
        lines.append(f"| {'.'.join(filter(None, key))} | {first} | {count} |")

    lines += ["", "## ONNX Runtime's own operators on the GPU", ""]
    others = sorted(since.keys() - schemas.keys())
    for domain in dict.fromkeys(domain for domain, _ in others):
        names = _names(name for own, name in others if own == domain)
        lines += _paragraph(f"In the domain `{domain or 'ai.onnx'}`: {names}.")

    lines += ["## Operators that only format", ""]
    lines += _paragraph(
        f"{_names(sorted(name for _, name in formatting.ALWAYS))} look up strings and maps on the "
        "host, which is [no fallback](../classical-models.md#strings-and-maps)."
    )

    lines += ["## Operators that need the CPU", ""]
    missing = sorted(schemas.keys() - since.keys() - formatting.ALWAYS)
    for domain in dict.fromkeys(domain for domain, _ in missing):
        names = _names(name for own, name in missing if own == domain)
        lines += _paragraph(f"In the domain `{domain or 'ai.onnx'}`: {names}.")
    return "\n".join(lines)


def page():
    introduction = PATH.read_text(encoding="utf-8").partition(MARKER)[0]
    return f"{introduction}{MARKER}\n\n{generated()}"


if __name__ == "__main__":
    PATH.write_text(page(), encoding="utf-8")
