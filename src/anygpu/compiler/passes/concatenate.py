"""Has the parts of a concatenation computed straight into their places in it.

That applies to those that a product reads, which would otherwise be copied for it. Where one is a
stretch of another, as in a dense block, they share their memory.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from anygpu.compiler.passes.algebra import with_base
from anygpu.compiler.passes.fuse import Group
from anygpu.compiler.passes.orders import Orders, same_layout
from anygpu.ir import sizes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Source, Value, walk
from anygpu.ir.rewrite import rewrite, with_inputs
from anygpu.ir.sizes import Size
from anygpu.kernels.codegen.tiles import HALF_RUN
from anygpu.kernels.problem import PLAIN_VIEWS, base_of, pack
from anygpu.ops import convolution, matrix, views

_MOST_PARTS = 32


class Part(NamedTuple):
    """Where a value lies: in `whole`, from `start` along its axis."""

    whole: Value
    start: Size


def _parts(whole: Value) -> list[Value]:
    axis, found, stack = whole.attrs["axis"], list[Value](), [whole]
    while stack and len(found) <= _MOST_PARTS:
        if (value := stack.pop()).op is views.CONCAT and value.attrs["axis"] == axis:
            stack += reversed(value.inputs)
        else:
            found.append(value)
    return found


def _is_computed(value: Value) -> bool:
    return value.source is Source.INPUTS and bool(base_of(value).inputs)


def _read_by(product: Value) -> Value | None:
    """The concatenation that is a product's first operand, if it has few parts, some computed."""
    if product.op not in (matrix.MATMUL, convolution.CONV):
        return None
    whole = base_of(product.inputs[0])
    parts = _parts(whole) if whole.op is views.CONCAT else []
    return whole if len(parts) <= _MOST_PARTS and any(map(_is_computed, parts)) else None


def _joined(parts: Sequence[Value], like: Value) -> Value:
    return views.concat(parts, like.attrs["axis"])


def _in_whole_runs(conv: Value) -> Value | None:
    """Pad each part's channels, and the weights alike, so that every part starts a run."""
    whole = _read_by(conv)
    if conv.op is not convolution.CONV or whole is not conv.inputs[0] or whole is None:
        return None
    weights, parts = conv.inputs[1], _parts(whole)
    counts = [x.shape[1] for x in parts if isinstance(x.shape[1], int)]
    is_plain = conv.attrs["groups"] == 1 == whole.attrs["axis"] and len(counts) == len(parts)
    if not is_plain or weights.source is not Source.CONSTANTS:
        return None
    if not any(count % HALF_RUN for count in counts):
        return None

    def padded(pieces: Sequence[Value]) -> Value:
        rest = [(0, 0)] * (conv.rank - 2)
        return _joined([views.pad(x, [(0, -x.shape[1] % HALF_RUN), *rest]) for x in pieces], whole)

    return with_inputs(conv, [padded(parts), padded(views.split(weights, counts, 1))])


def prepare_concatenations(outputs: Sequence[Value]) -> list[Value]:
    """Copy each part that no kernel would store in the order of the whole."""
    orders = Orders()

    def rule(product: Value) -> Value | None:
        if (whole := _read_by(product)) is None:
            return None
        order = orders[whole]

        def storable(x: Value) -> Value:
            is_stored = _is_computed(x) and x.op not in PLAIN_VIEWS
            return x if is_stored and same_layout(x.shape, orders[x], order) else pack(x, order)

        joined = _joined([storable(x) for x in _parts(whole)], whole)
        return with_inputs(product, [with_base(product.inputs[0], joined), product.inputs[1]])

    return rewrite(rewrite(outputs, _in_whole_runs), rule)


def parts_to_store(outputs: Sequence[Value]) -> dict[Value, list[Value]]:
    found = {whole: _parts(whole) for whole in map(_read_by, walk(outputs)) if whole is not None}
    return {
        whole: parts
        for whole, parts in found.items()
        if all(x.inputs and x.op not in PLAIN_VIEWS and x.source is Source.INPUTS for x in parts)
    }


def place_parts(
    wholes: Mapping[Value, Sequence[Value]],
    groups: Sequence[Group],
    taken: Collection[Value],
    orders: Orders,
    storage: Mapping[Value, DType],
) -> dict[Value, Part]:
    """The values that lie in a concatenation, itself among them. Those `taken` lie elsewhere."""
    roots, placed = {group.root for group in groups}, dict[Value, Part]()
    for whole, parts in sorted(wholes.items(), key=lambda item: -len(item[1])):
        axis, dtype = whole.attrs["axis"], storage.get(whole, whole.dtype)
        starts = list(itertools.accumulate((x.shape[axis] for x in parts[:-1]), initial=0))
        is_innermost = all(
            whole.shape[x] == 1 for x in orders[whole][orders[whole].index(axis) + 1 :]
        )
        if whole in placed or not all(
            x in roots
            and x not in taken
            and storage.get(x, x.dtype) == dtype
            and same_layout(x.shape, orders[x], orders[whole])
            for x in (whole, *parts)
        ):
            continue
        if is_innermost and not all(
            sizes.is_multiple(x, HALF_RUN) for x in (*starts, whole.shape[axis])
        ):
            continue  # each part's own kernels would lose their runs
        if (first := placed.get(parts[0])) is not None:
            wanted = [Part(first.whole, first.start + start) for start in starts]
            if first.whole.attrs["axis"] == axis and wanted == [placed.get(x) for x in parts]:
                placed[whole] = first
        elif len(set(parts)) == len(parts) and placed.keys().isdisjoint(parts):
            placed |= {x: Part(whole, start) for x, start in zip(parts, starts, strict=True)}
            placed[whole] = Part(whole, 0)
    return placed
