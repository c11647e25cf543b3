"""The operators that can be applied to each part of an element apart."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from anygpu.torch import schemas
from anygpu.torch.schemas import Operator

aten = torch.ops.aten


def _packets(names: str) -> frozenset[object]:
    return frozenset(getattr(aten, name) for name in names.split())


# These only move elements.
MOVES = _packets("""
    cat stack flip roll repeat index index_select gather take masked_select embedding where tril
    triu constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d fill zero masked_fill masked_scatter index_fill index_copy
    slice_scatter select_scatter diagonal_scatter as_strided_scatter diag_embed im2col
    pixel_shuffle pixel_unshuffle channel_shuffle slice_backward select_backward diagonal_backward
""")
# These may also add them up, or multiply them by real numbers.
SUMS = _packets("""
    sum mean cumsum trace neg index_put _index_put_impl put scatter scatter_add index_add col2im
    unfold_backward embedding_dense_backward reflection_pad1d_backward reflection_pad2d_backward
    reflection_pad3d_backward replication_pad1d_backward replication_pad2d_backward
    replication_pad3d_backward linspace
""")

_ELEMENTS = {"self", "tensors", "src", "source", "other", "weight", "values", "value", "input"}
_ELEMENTS |= {"grad", "grad_in", "grad_output", "start", "end"}


def mapped(
    op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], part: Callable[[Any], Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments, with `part` of each tensor and number that holds elements."""
    kinds = {x.name: str(x.type) for x in op._schema.arguments}
    given = {
        name: tree_map(part, x) if name in _ELEMENTS and "int" not in kinds[name] else x
        for name, x in schemas.named(op, args, kwargs).items()
    }
    return [*given.values()][: len(args)], {name: given[name] for name in kwargs}
