"""Compiles sizes to one Python function, for the runs that bring new bindings."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from anygpu.ir.sizes import Apply, Bindings, Expr, Size, Symbol, evaluate, in_order

_LONGEST_SUM = 100  # Python's compiler recurses into each `+`
_MOST_OPERANDS = 30_000  # and takes kilobytes for each


def _one_by_one(sizes: Sequence[Size], bindings: Bindings) -> tuple[int, ...]:
    known: dict[Expr, int] = {}
    return tuple(evaluate(size, bindings, known) for size in sizes)


def evaluator(sizes: Sequence[Size]) -> Callable[[Bindings], tuple[int, ...]]:
    """A function that evaluates many sizes at once, far faster than `sizes.evaluate` does."""
    expressions = list(in_order(sizes))
    if sum(len(size.parts) for size in expressions) > _MOST_OPERANDS:
        return functools.partial(_one_by_one, sizes)
    scope: dict[str, Any] = {}
    names: dict[Expr, str] = {}

    def name_of(size: Size) -> str:
        return str(size) if isinstance(size, int) else names[size]

    def hold(thing: object) -> str:
        scope[name := f"held{len(scope)}"] = thing
        return name

    def code_of(size: Expr) -> str:
        if isinstance(size, Symbol):
            return f"bindings[{hold(size)}]"
        if isinstance(size, Apply):
            return f"{hold(size.function)}({', '.join(map(name_of, size.args))})"
        terms = ["*".join([str(c), *map(name_of, atoms)]) for atoms, c in size.terms.items()]
        return " + ".join(terms) if len(terms) <= _LONGEST_SUM else f"sum([{', '.join(terms)}])"

    lines = []
    for number, size in enumerate(expressions):
        lines.append(f"    v{number} = {code_of(size)}\n")
        names[size] = f"v{number}"
    results = "".join(f"{name_of(size)}, " for size in sizes)
    exec(f"def run(bindings):\n{''.join(lines)}    return ({results})", scope)
    run: Callable[[Bindings], tuple[int, ...]] = scope["run"]
    return run
