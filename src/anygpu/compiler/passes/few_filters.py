"""Rewrites a convolution with few filters, such as the one that ends in a picture's three colours.

Its product would load each input once for every tap, to fill a few columns of a tile. So each tap
along the last axis becomes a filter of its own, and their results are shifted and added.
"""

import functools
import operator

from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Source, Value
from anygpu.kernels.codegen.tiles import NUMBER_RUN
from anygpu.ops import convolution, views
from anygpu.ops.elementwise import cast

_MOST_COLUMNS = 32
_SHALLOWEST = 4  # times the columns; with less depth, storing them costs more than it saves
FEWEST_POSITIONS = 1 << 16  # that repay another dispatch


def with_taps_as_filters(conv: Value) -> Value | None:
    (x, weights), attrs = conv.inputs, conv.attrs
    if weights.source is not Source.CONSTANTS or conv.dtype not in dtypes.FLOATS:
        return None
    filters, *window, taps = weights.shape
    columns, depth = filters * taps, sizes.product(window)
    if not (isinstance(taps, int) and isinstance(columns, int) and isinstance(depth, int)):
        return None
    is_narrow = taps > 2 and 0 < columns <= min(_MOST_COLUMNS, depth // _SHALLOWEST)
    if not is_narrow or attrs["groups"] != 1 or attrs["stride"][-1] != 1:
        return None

    weights = views.reshape(views.move_axis(weights, -1, 0), (columns, *window, 1))
    weights = views.pad(weights, [(0, -columns % NUMBER_RUN), *[(0, 0)] * (weights.rank - 1)])
    *padding, last = attrs["padding"]
    shape = (conv.shape[0], weights.shape[0], *conv.shape[2:-1], x.shape[-1])
    attrs = {**attrs, "padding": (*padding, (0, 0))}
    partial = conv.graph.add(convolution.CONV, [x, weights], conv.dtype, shape, **attrs)
    partial = views.pad(cast(partial, dtypes.widened(conv.dtype)), [last])

    def share(tap: int) -> Value:
        own = views.narrow(partial, 1, tap * filters, filters)
        return views.narrow(own, -1, tap * attrs["dilation"][-1], conv.shape[-1])

    return cast(functools.reduce(operator.add, map(share, range(taps))), conv.dtype)
