"""Faults that are planted in the compiler, each of which the differential tests must catch."""

import dataclasses

import pytest

from anygpu import ops
from anygpu.compiler import lower
from anygpu.compiler.passes import recognise
from anygpu.kernels.codegen import builder, scalars
from tests.differential import variants
from tests.differential.arena import Trespass
from tests.differential.cases import Case
from tests.differential.checking import WrongResult, check
from tests.differential.search import search


def in_template(monkeypatch, path, old, new):
    template = builder.template
    assert old in template(path)
    changed = template(path).replace(old, new)
    monkeypatch.setattr(builder, "template", lambda x: changed if x == path else template(x))


def nearly_gelu(g):
    x = g.input((5, 7), "float32", "normal", 0)
    return [x * (1 + ops.erf(x * 0.7075))]


def sums(g):
    x = g.input((5, 7), "float32", "grid", 0)
    return [ops.reduce_sum(ops.cumulative_sum(ops.relu(x), 1), 0)]


def in_place(g):
    return [g.input((5, 7), "float32", "grid", 0) * 2 + 1]


def test_a_wrong_fusion_is_caught(monkeypatch):
    """It takes 0.7075 for the square root of a half, which changes the fourth digit."""
    monkeypatch.setattr(recognise, "_TOLERANCE", 0)
    assert check(nearly_gelu).verdict == "clean"
    monkeypatch.setattr(recognise, "_TOLERANCE", 0.01)
    with pytest.raises(WrongResult) as caught:
        check(nearly_gelu)
    assert "It ran fused" in caught.value.__notes__[0]


def test_a_stray_write_is_caught(monkeypatch):
    """One element too many, whose value nothing reads."""
    assert check(in_place).runs == 1
    in_template(monkeypatch, "elementwise/elementwise.slang", "item < ", "item <= ")
    with pytest.raises(Trespass, match="stray write at byte 140 of output y0, which has 140"):
        check(in_place)


def test_a_stale_read_is_caught(monkeypatch):
    """A step is left out, after a run that has left the right numbers in the scratch."""
    assert check(sums).verdict == "clean"
    schedule = lower.Lowering.schedule

    def without_first_step(*arguments):
        whole = schedule(*arguments)
        return dataclasses.replace(whole, steps=whole.steps[1:])

    monkeypatch.setattr(lower.Lowering, "schedule", without_first_step)
    with pytest.raises(WrongResult, match="is nan"):
        check(sums)


def test_a_missing_barrier_is_caught(monkeypatch):
    """A software driver runs dispatches one after another, so its results would be right."""
    schedule = lower.Lowering.schedule

    def in_one_level(*arguments):
        whole = schedule(*arguments)
        steps = [dataclasses.replace(step, level=0) for step in whole.steps]
        return dataclasses.replace(whole, steps=steps)

    monkeypatch.setattr(lower.Lowering, "schedule", in_one_level)
    with pytest.raises(Trespass, match="races with"):
        check(sums)


def test_arithmetic_in_float16_is_caught(monkeypatch):
    def product(g):
        return [g.input((5, 7), "float32", "normal", 0) * 1.1]

    rounded = "unpack_float16(float16_bits({} * {}), 0)"
    monkeypatch.setitem(scalars._OPERATORS, "multiply", rounded)
    with pytest.raises(WrongResult):
        check(product)


def test_a_failure_shrinks_to_a_program_that_fails_by_itself(monkeypatch):
    def run(case, _):
        if "ops.concat" in case.source and "ops.reduce_" in case.source:
            case.run()

    def refuse(*_):
        raise RuntimeError("planted")

    monkeypatch.setattr(variants.Variant, "compile", refuse)
    first = []
    failure = search(0, 1000, run, found=first.append)
    assert len(failure.source) < len(first[0].source)
    with pytest.raises(RuntimeError, match="planted"):
        Case(str(failure)).run()
