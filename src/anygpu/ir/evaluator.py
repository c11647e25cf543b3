"""Compiles sizes to one Python function, for the runs that bring new bindings."""

from collections.abc import Callable, Sequence
from typing import Any

from anygpu.ir.sizes import Apply, Bindings, Expr, Size, Symbol, in_order

_LONGEST_SUM = 100  # Python's compiler recurses into each `+`


def evaluator(sizes: Sequence[Size]) -> Callable[[Bindings], tuple[int, ...]]:
    """A function that evaluates many sizes at once, far faster than `sizes.evaluate` does."""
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
    for number, size in enumerate(in_order(sizes)):
        lines.append(f"    v{number} = {code_of(size)}\n")
        names[size] = f"v{number}"
    results = "".join(f"{name_of(size)}, " for size in sizes)
    exec(f"def run(bindings):\n{''.join(lines)}    return ({results})", scope)
    run: Callable[[Bindings], tuple[int, ...]] = scope["run"]
    return run
