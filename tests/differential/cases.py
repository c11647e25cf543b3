"""Hypothesis draws recipes, and a recipe becomes a few small programs."""

import hashlib
import re
from typing import NamedTuple

from hypothesis import strategies as st

from anygpu.ir.graph import walk
from tests import masks
from tests.differential import composites, layers, pictures, sequences  # noqa: F401 (their steps)
from tests.differential.draft import IMPORTS, Draft
from tests.differential.steps import STEPS

_KINDS = [step for step, weight in STEPS.items() for _ in range(weight)]
# On both sides of what changes a plan: 1 and 4 rows, and the buckets' ends at 256 and 1,024.
_LENGTHS = (2, 3, 1, 4, 5, 8, 1, 17, 32, 33, 64, 100, 256, 257, 300, 1025, 0)
_MASKS = ("full", "floor", "full", "bound") * 3 + tuple(masks.SINGLE_MASKS)
_HEADER = f"""\
{IMPORTS}\
from tests.differential.checking import check


def build(g):
"""

# Hypothesis favours small and repeated integers, but spreads bytes evenly.
_CHOICES = st.binary(min_size=61, max_size=61)
recipes = st.tuples(_CHOICES, st.lists(_CHOICES, min_size=1, max_size=6))


class Case(NamedTuple):
    source: str  # a program that checks one graph, and leaves what it found in `report`
    sibling: int = 0

    def run(self):
        names = {}
        exec(compile(self.source, "<generated>", "exec"), names)
        return names["report"]

    @property
    def has_cheap_siblings(self):
        return "pick=" in self.source and "check(build, [" not in self.source

    def _digest(self, pattern):
        graph = self.source.partition("report =")[0]
        return hashlib.sha256(re.sub(pattern, "", graph).encode()).hexdigest()[:16]

    @property
    def graph(self):
        """Equal for graphs that differ at most in their data and settings."""
        return self._digest(r"(?<='), \d+\)")

    @property
    def structure(self):
        """Equal also for those that differ in their sizes and other numbers."""
        return self._digest(r"\b\d+\b")


def _settings(choices):
    d = Draft("float32", [{}], hinted=False, sibling=0)
    d.choose_from(choices)
    runs = [{}]
    if d.chance(0.35):
        names = d.pick("n", "n", "nm")
        runs = [{name: d.pick(*_LENGTHS) for name in names} for _ in range(d.pick(2, 2, 3))]
        runs += runs[: d.below(2)]
    floats = d.pick("float32", "float16", "float32", "float16", "float32", "bfloat16", "float64")
    settings = {
        "mask": d.pick("full", "bound") if floats == "float64" else d.pick(*_MASKS),
        "precision": "fp16" if d.chance(0.25) else "model",
        "hinted": len(runs) > 1 and d.chance(0.5),
        "layout": d.pick("shifted", "spaced", "transposed") if d.chance(0.12) else "dense",
        "pick": d.below(256) if d.chance(0.5) else 0,
    }
    return floats, d.chance(0.3), runs, settings


def _outputs(d):
    """All that nothing reads, and perhaps an input, a value on the way, or one value twice."""
    read = {x for term in d.results for value in walk([term.value]) for x in value.inputs}
    outputs = [term for term in dict.fromkeys(d.results) if term.value not in read]
    outputs += [d.pick(*d.terms, *outputs) for _ in range(d.pick(0, 0, 0, 1, 1, 2))]
    return outputs[:: d.pick(1, -1)]


def _aliases(d, outputs):
    aliases = {}
    for number, y in enumerate(outputs):
        fitting = [
            name
            for name, x in d.inputs().items()
            if (x.dtype, x.shape) == (y.value.dtype, y.shape) and name not in aliases.values()
        ]
        if fitting and d.chance(0.3):
            aliases[f"y{number}"] = d.pick(*fitting)
    return aliases


def _program(lines, outputs, arguments):
    body = "".join(f"    {line}\n" for line in (*lines, f"return {outputs}"))
    return f"{_HEADER}{body}\n\nreport = check({', '.join(['build', *arguments])})\n"


def case_of(recipe, sibling=0):
    """None if no step fits."""
    choices, steps = recipe
    floats, extreme, runs, settings = _settings(choices)
    d = Draft(floats, runs, hinted=settings["hinted"], sibling=sibling, extreme=extreme)
    try:
        for step in steps:
            d.take_step(_KINDS[int.from_bytes(step[:2]) % len(_KINDS)], step[2:])
    except Exception as error:
        error.add_note(_program(d.lines, [], [f"{runs}", f"hinted={settings['hinted']}"]))
        raise
    if not d.results:
        return None

    d.choose_from(choices[::-1])
    outputs = _outputs(d)
    settings["aliases"] = _aliases(d, outputs)
    used = {str(size) for x in d.inputs().values() for size in x.shape}
    runs = [{name: n for name, n in lengths.items() if name in used} for lengths in runs]
    usual = ("full", "model", "dense")
    arguments = [f"{k}={x!r}" for k, x in settings.items() if x and x not in usual]
    return Case(_program(d.lines, outputs, [f"{runs}"] * bool(runs[0]) + arguments), sibling)
