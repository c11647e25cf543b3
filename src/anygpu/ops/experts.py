"""A mixture of experts: each token goes through a few of many layers, and only those are read."""

from collections.abc import Callable

from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ops import creation, views
from anygpu.ops.elementwise import cast, equal, minimum
from anygpu.ops.indexing import take, take_along
from anygpu.ops.reductions import reduce_sum
from anygpu.ops.scans import cumulative_sum
from anygpu.ops.scattering import scatter_flat

# Takes rows (tiles, rows, width) and each tile's expert, and gives rows.
Layer = Callable[[Value, Value], Value]

_FEWEST_ROWS, _MOST_ROWS = 16, 128  # of a tile


def _in_tiles(x: Value, choices: Value, experts: int, layer: Layer) -> Value:
    """Sorts the tokens by expert, and fills each expert's last tile with spare rows."""
    graph, (tokens, each) = x.graph, choices.shape
    pairs, choices = choices.size, views.reshape(choices, (1, choices.size))
    usual = sizes.round_up(sizes.ceil_divide(pairs, experts), _FEWEST_ROWS)
    rows = sizes.minimum(sizes.maximum(usual, _FEWEST_ROWS), _MOST_ROWS)
    tiles = (pairs + experts * (rows - 1)) // rows

    so_far = cumulative_sum(
        cast(equal(choices, creation.iota(graph, experts)[:, None]), "int32"), 1
    )
    own_tiles = (so_far[:, -1] + (rows - 1)) / rows
    ends = cumulative_sum(own_tiles, 0)
    places = take(ends - own_tiles, choices[0], 0) * rows + take_along(so_far, choices, 0)[0] - 1
    empty = creation.full(graph, (tiles * rows,), 0, dtypes.int32)
    sources = scatter_flat(empty, places, creation.iota(graph, pairs) / each)
    owners = reduce_sum(cast(ends <= creation.iota(graph, tiles)[:, None], dtypes.int32), 1)

    y = layer(
        views.reshape(take(x, sources, 0), (tiles, rows, x.shape[1])), minimum(owners, experts - 1)
    )
    y = take(views.reshape(y, (tiles * rows, y.shape[-1])), places, 0)
    return views.reshape(y, (tokens, each, y.shape[-1]))


def mixture(x: Value, choices: Value, weights: Value, experts: int, layer: Layer) -> Value:
    """`x` is (tokens, width). Each token has a row of int32 `choices`, and one of `weights`."""
    if x.graph.guards.at_most(choices.size, experts):  # few tokens share an expert
        rows = views.reshape(views.repeat(x, choices.shape[1], 0), (choices.size, 1, x.shape[1]))
        y = layer(rows, views.reshape(choices, (choices.size,)))
        y = views.reshape(y, (*choices.shape, y.shape[-1]))
    else:
        y = _in_tiles(x, choices, experts, layer)
    return cast(reduce_sum(cast(y, weights.dtype) * weights[..., None], 1), x.dtype)
