"""Matrix products."""

import numpy as np

from anygpu.errors import InputError
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import OPERATORS, Kind, Op, Value
from anygpu.ops import views
from anygpu.ops._checks import common_type

# Its operands have the same batch axes.
MATMUL = Op("matmul", Kind.KERNEL, np.matmul)


def broadcast_batch(*matrices: Value) -> list[Value]:
    """Broadcast all axes but the last two."""
    first = matrices[0]
    probe = first.graph.constant(False)
    batch = views.broadcast_shape(probe, *(x.shape[:-2] for x in matrices))
    return [views.broadcast_to(x, (*batch, *x.shape[-2:])) for x in matrices]


def swap_last(x: Value) -> Value:
    return views.move_axis(x, -1, -2)


def matmul(a: Value, b: Value) -> Value:
    """NumPy's `matmul`."""
    dtype = common_type("matmul", [a, b], dtypes.NUMBERS)
    message = f"cannot multiply {list(a.shape)} by {list(b.shape)}"
    if a.rank == 0 or b.rank == 0:
        raise InputError(message)
    a.graph.guards.require_equal(a.shape[-1], b.shape[max(b.rank - 2, 0)], message)
    if b.rank == 1:
        return views.squeeze(matmul(a, b[:, None]), -1)
    if a.rank == 1:
        return views.squeeze(matmul(a[None], b), -2)
    if a.rank > 2 and set(b.shape[:-2]) <= {1}:  # one tall product fills tiles better than a batch
        rows = views.reshape(a, (sizes.product(a.shape[:-1]), a.shape[-1]))
        leading = (1,) * (b.rank - a.rank) + a.shape[:-1]
        return views.reshape(matmul(rows, views.reshape(b, b.shape[-2:])), (*leading, b.shape[-1]))
    a, b = broadcast_batch(a, b)
    return a.graph.add(MATMUL, [a, b], dtype, (*a.shape[:-1], b.shape[-1]))


OPERATORS["matmul"] = matmul
