"""Einstein summation, as transposes and matrix products."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from anygpu.errors import InputError
from anygpu.ir import sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.ops import creation, indexing, views
from anygpu.ops.matrix import matmul
from anygpu.ops.reductions import reduce_sum

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


class _Term(NamedTuple):
    value: Value
    labels: list[str]

    def sizes_at(self, labels: Sequence[str]) -> list[Size]:
        return [self.value.shape[self.labels.index(label)] for label in labels]

    def ordered(self, labels: Sequence[str]) -> Value:
        return views.transpose(self.value, [self.labels.index(label) for label in labels])


def _labels(term: str, hidden: int) -> list[str]:
    """One label an axis. Those under the ellipsis are numbered from its end, to broadcast."""
    head, ellipsis, tail = term.partition("...")
    return [*head, *(str(i) for i in range(-hidden, 0) if ellipsis), *tail]


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[_Term], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    written = left.split(",")
    message = f"the equation {equation!r} does not fit {[list(x.shape) for x in operands]}"
    if len(written) != len(operands) or not all(re.fullmatch(_TERM, t) for t in [*written, right]):
        raise InputError(message)
    hidden = [x.rank - len(t.replace("...", "")) for t, x in zip(written, operands, strict=True)]
    terms = [_Term(x, _labels(t, n)) for x, t, n in zip(operands, written, hidden, strict=True)]
    if not arrow:
        once = (label for label, n in Counter(left).items() if n == 1 and label.isalpha())
        right = "..." + "".join(sorted(once))
    result = _labels(right, max(hidden))
    known = {label for term in terms for label in term.labels}
    ranks_fit = all(len(term.labels) == term.value.rank for term in terms)
    if not ranks_fit or len(known.intersection(result)) != len(result):
        raise InputError(message)
    return terms, result


def _diagonals(term: _Term) -> _Term:
    """Keep the elements whose indices agree on axes with one label."""
    x, labels = term
    for first, label in enumerate(labels):
        if label in labels[first + 1 :]:
            second = labels.index(label, first + 1)
            size = x.shape[first]
            x.graph.guards.require_equal(size, x.shape[second], f"the axes {label!r} differ")
            rest = [axis for axis in range(x.rank) if axis not in (first, second)]
            x = views.transpose(x, [first, second, *rest])
            x = views.reshape(x, (size * size, *x.shape[2:]))
            x = indexing.take(x, creation.iota(x.graph, size) * (size + 1), 0)
            return _diagonals(_Term(x, [label, *(labels[axis] for axis in rest)]))
    return term


def _keep(term: _Term, wanted: Collection[str]) -> _Term:
    summed = [axis for axis, label in enumerate(term.labels) if label not in wanted]
    return _Term(reduce_sum(term.value, summed), [x for x in term.labels if x in wanted])


def _contract(a: _Term, b: _Term, wanted: set[str]) -> _Term:
    a, b = _keep(a, wanted.union(b.labels)), _keep(b, wanted.union(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    batch = [label for label in shared if label in wanted]
    inner = [label for label in shared if label not in wanted]
    rows, columns = ([x for x in term.labels if x not in shared] for term in (a, b))
    depth = views.broadcast_shape(a.value.graph.constant(0), a.sizes_at(inner), b.sizes_at(inner))

    def matrices(term: _Term, own: list[str]) -> Value:
        x = term.ordered([*batch, *own, *inner])
        x = views.broadcast_to(x, (*term.sizes_at([*batch, *own]), *depth))
        sides = sizes.product(term.sizes_at(own)), sizes.product(depth)
        return views.reshape(x, (*term.sizes_at(batch), *sides))

    left, right = matrices(a, rows), views.move_axis(matrices(b, columns), -1, -2)
    y = matmul(left, right) if inner else left * right
    shape = (*y.shape[:-2], *a.sizes_at(rows), *b.sizes_at(columns))
    return _Term(views.reshape(y, shape), [*batch, *rows, *columns])


def einsum(equation: str, *operands: Value) -> Value:
    """NumPy's `einsum`. It contracts the operands from left to right."""
    terms, labels = _parse(equation, operands)
    result, *rest = map(_diagonals, terms)
    while rest:
        other = rest.pop(0)
        result = _contract(result, other, set(labels).union(*(term.labels for term in rest)))
    return _keep(result, labels).ordered(labels)
