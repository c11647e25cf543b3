"""Symbolic sizes must simplify without ever changing their value."""

import itertools
import operator
import random

import pytest

from anygpu.compiler.emit import ExpressionWriter, SymbolNames
from anygpu.errors import InputError
from anygpu.ir import sizes
from anygpu.ir.guards import Guards
from anygpu.ir.sizes import Index, Symbol

N, H, W = Symbol("n"), Symbol("h"), Symbol("w")


def test_random_expressions_keep_their_values():
    generator = random.Random(0)
    lane, row = Index("lane", 8), Index("row", H)
    leaves = [N, H, lane, row, row * 8 + lane, 1, 2, 3, 8, 12, -5]
    divisors = [2, 3, 4, 8, 16, H, H * 8, H + 1]
    arithmetic = [operator.add, operator.sub, operator.mul]

    def grow(depth):
        """An expression, and a function that computes it with plain integers."""
        if depth == 0:
            leaf = generator.choice(leaves)
            return leaf, lambda bindings: sizes.evaluate(leaf, bindings)
        a, first = grow(depth - 1)
        if generator.random() < 0.5:
            b, step = (
                generator.choice(divisors),
                generator.choice([operator.floordiv, operator.mod]),
            )
            return step(a, b), lambda bindings: step(first(bindings), sizes.evaluate(b, bindings))
        (b, second), step = grow(generator.randrange(depth)), generator.choice(arithmetic)
        return step(a, b), lambda bindings: step(first(bindings), second(bindings))

    for _ in range(1500):
        expression, direct = grow(4)
        fast = evaluator([expression])
        for n, h, at in itertools.product((0, 5), (1, 7), (0, 3, 7)):
            bindings = {N: n, H: h, lane: at, row: at % h}
            assert (sizes.evaluate(expression, bindings),) == fast(bindings) == (direct(bindings),)


def test_taking_an_index_apart_and_together_cancels():
    shape = (N, (H + 1) // 2 + 1, W, 24)
    position = Index("i", sizes.product(shape))
    assert sizes.ravel(sizes.unravel(position, shape), shape) is position


def test_lanes_of_a_run_share_their_quotient():
    run, lane = Index("run"), Index("lane", 8)
    assert (run * 8 + lane) // (W * 24) == run // (W * 3)


def test_strided_convolutions_have_one_form():
    assert (((H + 2 - 3) // 2 + 1) + 2 - 3) // 2 + 1 == (H + 3) // 4


def evaluator(expressions):
    """As a module has them."""
    writer = ExpressionWriter(names := SymbolNames())
    places, written = writer.places(expressions), writer.expressions()
    return lambda bindings: tuple(written.evaluate(names.named(bindings))[x] for x in places)


def test_guards_remember_their_answers():
    guards = Guards({N: 4, H: 4})
    assert guards.equal(N, H) and guards.at_most(N, 10)
    written = ExpressionWriter(SymbolNames()).conditions(guards.conditions)
    assert written.hold({"n": 7, "h": 7})
    assert not written.hold({"n": 7, "h": 8}) and not written.hold({"n": 11, "h": 11})
    with pytest.raises(InputError, match="too short, with n = 4"):
        guards.require_at_most(5, N, "too short")


@pytest.mark.parametrize("depth", [1100, 6000])
def test_a_size_may_be_deeper_than_the_stack(depth):
    n = sizes.Symbol("n")

    def chain(size, larger):
        for _ in range(depth):
            size = larger(larger(size - 3, 0), 1 - size) + 2
        return size

    deep, right = chain(n, sizes.maximum), chain(10**6, max)
    assert deep == chain(n, sizes.maximum) != chain(n + 1, sizes.maximum)
    assert (sizes.evaluate(deep, {n: 10**6}), *evaluator([deep])({n: 10**6})) == (right, right)
    assert sizes.symbols_of(deep) == {n} and len(repr(deep)) < 1000


def test_symbols_are_found_in_equal_parts_that_are_not_one_object():
    n, m = sizes.Symbol("n"), sizes.Symbol("m")
    assert sizes.symbols_of(sizes.maximum(n - m, 3) * sizes.minimum(n - m, 5)) == {n, m}
