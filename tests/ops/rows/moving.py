"""Views, indexing and creation."""

import numpy as np
import torch
from torch.nn import functional as F

from anygpu import ops
from tests.ops.rows.row import IMAGE, TIED, NumPyRow, Row, X, Y, alike, integers, normal

INDICES = integers(0, 3, 3, 6, 5)
PAIRS = np.array([[2, 0], [0, 3], [-2, 1]])
WIDTHS = [(0, 0), (2, 5), (3, 1)]


def padding(mode, gpu=False):
    return alike(
        lambda x, mode: ops.pad(x, WIDTHS[1:], mode=mode),
        lambda x, mode: np.pad(x, WIDTHS, mode),
        X,
        mode=mode,
        kind=NumPyRow,
        gpu=gpu,
    )


def assigned(x, key, values):
    x = x.copy()
    x[key] = values
    return x


def reverse_rows(x, lengths):
    x = x.copy()
    for i, j in np.ndindex(x.shape[:2]):
        x[i, j, : lengths[i, j, 0]] = x[i, j, : lengths[i, j, 0]][::-1]
    return x


def nonzero(x):
    found = np.argwhere(x)
    return np.pad(found, [(0, x.size - len(found)), (0, 0)], constant_values=-1), len(found)


def channels_outermost(x):
    """From the order DCR to CRD."""
    return x.unflatten(1, (4, -1)).transpose(1, 2).flatten(1, 2)


ROWS = {
    "reshape": NumPyRow(lambda x: ops.reshape(x, (2, -1)), lambda x: x.reshape(2, -1), X),
    "transpose": NumPyRow(ops.transpose, np.transpose, X),
    "move_axis": alike(ops.move_axis, np.moveaxis, X, source=0, destination=-1, kind=NumPyRow),
    "expand_dims": NumPyRow(lambda x: ops.expand_dims(x, (0, -1)), lambda x: x[None, ..., None], X),
    "squeeze": NumPyRow(ops.squeeze, np.squeeze, Y),
    "broadcast_to": alike(ops.broadcast_to, np.broadcast_to, Y, shape=(2, 4, 3), kind=NumPyRow),
    "narrow": Row(lambda x: ops.narrow(x, 1, 1, 2), lambda x: x.narrow(1, 1, 2), X),
    "strided_slice": NumPyRow(
        lambda x: ops.strided_slice(x, (1, None), (9, -4), (1, -2)), lambda x: x[1:9, :-4:-2], X
    ),
    "split": Row(lambda x: ops.split(x, [2, 0, 3], 2), lambda x: x.split([2, 0, 3], 2), X),
    "concat": Row(lambda x: ops.concat([x, -x] * 3, 1), lambda x: torch.cat([x, -x] * 3, 1), X),
    "stack": Row(lambda x: ops.stack([x, -x], -1), lambda x: torch.stack([x, -x], -1), X),
    "tile": NumPyRow(lambda x: ops.tile(x, (2, 1, 3)), lambda x: np.tile(x, (2, 1, 3)), X),
    "repeat": NumPyRow(lambda x: ops.repeat(x, 3, 1), lambda x: x.repeat(3, 1), X),
    "pad": Row(
        lambda x, fill: ops.pad(x, [(2, -1)], fill),
        lambda x, fill: F.pad(x, (2, -1), value=fill),
        X,
        np.array(7, "float32"),
    ),
    **{f"pad {mode}": padding(mode) for mode in ("edge", "reflect", "wrap")},
    "pad symmetric": padding("symmetric", gpu=True),
    "depth_to_space": Row(
        lambda x: [ops.depth_to_space(x, 2), ops.depth_to_space(x, 2, order="CRD")],
        lambda x: [F.pixel_shuffle(channels_outermost(x), 2), F.pixel_shuffle(x, 2)],
        normal(2, 12, 3, 5),
    ),
    "space_to_depth": Row(
        lambda x: [
            ops.space_to_depth(x, 2, order="CRD"),
            ops.depth_to_space(ops.space_to_depth(x, 2), 2),
        ],
        lambda x: [F.pixel_unshuffle(x, 2), x],
        IMAGE[..., 1:, 1:],
    ),
    "gather": alike(ops.gather, np.take, X, INDICES - 2, axis=1, kind=NumPyRow),
    "gather_elements": alike(
        ops.gather_elements, np.take_along_axis, X, INDICES, axis=1, kind=NumPyRow
    ),
    "gather_nd": NumPyRow(
        lambda x, i: [ops.gather_nd(x, i), ops.gather_nd(x, i, 1)],
        lambda x, i: [x[*i.T], x[np.arange(3), *i.T]],
        X,
        PAIRS,
    ),
    "scatter_elements": Row(
        lambda x, i, u: ops.scatter_elements(x, i, u, 1, reduction="mean"),
        lambda x, i, u: x.scatter_reduce(1, i, u, "mean"),
        X,
        INDICES,
        normal(3, 6, 5),
    ),
    "scatter_nd": NumPyRow(
        ops.scatter_nd, lambda x, i, u: assigned(x, tuple(i.T), u), X, PAIRS, normal(3, 5)
    ),
    "update_slice": NumPyRow(
        lambda x, u: ops.update_slice(x, u, (1, 0, 3)),
        lambda x, u: assigned(x, np.s_[1:2, :3, 3:], u),
        X,
        normal(1, 3, 2),
    ),
    "reverse_sequence": NumPyRow(
        lambda x, n: ops.reverse_sequence(x, n, time_axis=2),
        reverse_rows,
        X,
        integers(0, 5, 3, 4, 1),
    ),
    "nonzero": NumPyRow(ops.nonzero, nonzero, TIED, gpu=True),
    "nonzero scalar": NumPyRow(ops.nonzero, nonzero, np.array(2.0, "float32")),
    "full": NumPyRow(lambda x: ops.full(x.graph, x.shape, 7), lambda x: np.full_like(x, 7), X),
    "iota": NumPyRow(lambda x: ops.iota(x.graph, x.size, "int64"), lambda x: np.arange(x.size), X),
    "sequence": NumPyRow(
        lambda x: ops.sequence(x.graph, x.shape, 9, -2, "int16"),
        lambda x: np.arange(9, -111, -2, "int16").reshape(x.shape),
        X,
        gpu=True,
    ),
    "eye": NumPyRow(
        lambda x: ops.eye(x.graph, x.shape[1:], offset=-1), lambda x: np.eye(4, 5, -1, "float32"), X
    ),
    "fill_diagonals": NumPyRow(
        lambda x: [ops.fill_diagonals(x, 0, 2), ops.fill_diagonals(x, 0, stop=-1)],
        lambda x: [np.tril(x, 1), np.triu(x, -1)],
        X,
    ),
    "one_hot": Row(
        lambda i, values: ops.one_hot(i - 4, 4, values, axis=1),
        lambda i, values: values[F.one_hot(i, 4)].transpose(1, 2),
        TIED,
        normal(2),
    ),
}
