"""Computes only the part of a value that is used, such as one token of an encoder's last layer.

A slice along one axis moves up through each operation whose readers all want that same slice.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from anygpu.ir import sizes
from anygpu.ir.graph import Kind, Source, Value, walk
from anygpu.ir.rewrite import with_inputs
from anygpu.ir.sizes import Shape, Size
from anygpu.ops import attend, matrix, norms, views


class _Cut(NamedTuple):
    """A range of the middle axis of a tensor as (-1, extent, inner), so reshapes leave it alone."""

    extent: Size
    inner: Size
    start: Size
    length: Size

    def axis_in(self, shape: Shape) -> int | None:
        """The axis that holds all of the extent, if one does."""
        for axis in range(len(shape)):
            within = sizes.divide_exactly(self.inner, sizes.product(shape[axis + 1 :]))
            if (
                within is not None
                and sizes.divide_exactly(shape[axis], within * self.extent) is not None
            ):
                return axis
        return None

    def shape_of(self, shape: Shape) -> Shape:
        axis = self.axis_in(shape)
        assert axis is not None
        return (*shape[:axis], shape[axis] // self.extent * self.length, *shape[axis + 1 :])

    def of(self, x: Value) -> Value:
        outer = x.size // (self.extent * self.inner)
        whole = views.reshape(x, (outer, self.extent, self.inner))
        part = views.strided(whole, (0, self.start, 0), (1, 1, 1), (outer, self.length, self.inner))
        return views.reshape(part, self.shape_of(x.shape))


def _sliced(view: Value) -> _Cut | None:
    whole = view.inputs[0].shape
    axes = [axis for axis in range(view.rank) if view.shape[axis] != whole[axis]]
    if len(axes) != 1 or set(view.attrs["steps"]) != {1} or 0 in (*whole, *view.shape):
        return None
    (axis,) = axes
    inner = sizes.product(whole[axis + 1 :])
    return _Cut(whole[axis], inner, view.attrs["starts"][axis], view.shape[axis])


def _input_axes(value: Value, axis: int) -> Sequence[int | None] | None:
    """Where `axis` comes from in each input. None means that one, or all, is needed whole."""
    op, last = value.op, value.rank - 1
    if op.kind is Kind.POINTWISE:
        return [axis] * len(value.inputs)
    if op is views.TRANSPOSE:
        return [value.attrs["order"][axis]]
    if op is views.BROADCAST:
        return [None if value.inputs[0].shape[axis] == 1 else axis]
    if op in (norms.NORMALIZE, norms.SOFTMAX) and axis not in value.attrs["axes"]:
        return [axis]
    if op is matrix.MATMUL and axis == last - 1:
        return [axis, None]
    if op is attend.ATTENTION and axis == last - 1:
        return [axis, None, None, *[axis] * len(value.inputs[3:])]
    return None


def _input_cuts(value: Value, cut: _Cut) -> list[_Cut | None] | None:
    """What `cut` of the value needs of each input, unless it cannot be computed alone."""
    axis = cut.axis_in(value.shape)
    if axis is None or value.source is Source.CONSTANTS:
        return None
    if value.op is views.RESHAPE:
        return None if cut.axis_in(value.inputs[0].shape) is None else [cut]
    axes = _input_axes(value, axis)
    if axes is None or any(0 in x.shape for x in value.inputs):
        return None
    within = cut.inner // sizes.product(value.shape[axis + 1 :])
    cuts = [
        None if own is None else cut._replace(inner=within * sizes.product(x.shape[own + 1 :]))
        for x, own in zip(value.inputs, axes, strict=True)
    ]
    # An input may name the extent by another symbol, which only a guard makes equal.
    pairs = zip(value.inputs, cuts, strict=True)
    return None if any(own and own.axis_in(x.shape) is None for x, own in pairs) else cuts


def prune(outputs: Sequence[Value]) -> list[Value]:
    order = walk(outputs)
    after_kernel: set[Value] = set()  # elsewhere, fusion already skips what a slice leaves out
    for value in order:
        if value.op.kind is Kind.KERNEL or not after_kernel.isdisjoint(value.inputs):
            after_kernel.add(value)

    wanted: dict[Value, set[_Cut | None]] = defaultdict(set, {x: {None} for x in outputs})
    cuts: dict[Value, _Cut] = {}
    needs: dict[Value, list[_Cut | None]] = {}
    for value in reversed(order):
        cut, *others = wanted[value]
        if value in after_kernel:
            if value.op is views.SLICE:
                needs[value] = [_sliced(value)]
            elif cut and not others and (found := _input_cuts(value, cut)):
                cuts[value], needs[value] = cut, found
        for number, x in enumerate(value.inputs):
            wanted[x].add(needs[value][number] if value in needs else None)

    rebuilt: dict[Value, Value] = {}

    def operand(x: Value, cut: _Cut | None) -> Value:
        return rebuilt[x] if cut is None or x in cuts else cut.of(rebuilt[x])

    for value in order:
        with value.graph.origin(value.origin):
            if value in cuts:
                shape = cuts[value].shape_of(value.shape)
                attrs = {**value.attrs, **({"shape": shape} if "shape" in value.attrs else {})}
                inputs = map(operand, value.inputs, needs[value])
                rebuilt[value] = value.graph.add(value.op, inputs, value.dtype, shape, **attrs)
            elif value.op is views.SLICE and value.inputs[0] in cuts:
                rebuilt[value] = views.reshape(rebuilt[value.inputs[0]], value.shape)
            else:
                rebuilt[value] = with_inputs(value, (rebuilt[x] for x in value.inputs))
    return [rebuilt[value] for value in outputs]
