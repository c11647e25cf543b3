"""Packs the operands of products the way that their kernels load them fastest."""

from collections.abc import Callable, Sequence

from anygpu.compiler.constants import derivation_of
from anygpu.compiler.passes.algebra import with_base
from anygpu.compiler.passes.few_filters import FEWEST_POSITIONS, with_taps_as_filters
from anygpu.compiler.passes.orders import Orders, channels_last, row_major, same_layout
from anygpu.compiler.passes.precision import matrix_operands
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import INPUT, Source, Value, walk
from anygpu.ir.rewrite import rewrite, with_inputs
from anygpu.ir.sizes import Index, Shape, Size
from anygpu.kernels.codegen.tiles import HALF_RUN, NUMBER_RUN
from anygpu.kernels.matrix import codes, fragment
from anygpu.kernels.matrix.depthwise import is_depthwise
from anygpu.kernels.matrix.product import as_weights, matrices_of, product_of
from anygpu.kernels.problem import PACK, base_of, pack
from anygpu.ops import attend, convolution, elementwise, indexing, matrix, norms, views
from anygpu.ops.recurrence import RECURRENT
from anygpu.ops.recurrence_gradients import ADJOINT

# A second operand that is no constant is packed on each run if this many rows then use it.
_ROWS_WORTH_PACKING = 2048
_SIDE_WORTH_PADDING = 256
_POSITIONS_WORTH_PADDING = 2048


def _channels_last(conv: Value, orders: Orders, is_large: bool) -> Value:
    x, weights = conv.inputs
    wanted, channels = channels_last(conv.rank), x.shape[1]
    innermost = [axis for axis in orders[x] if x.shape[axis] != 1][-1:]
    extra = 0
    if conv.attrs["groups"] == 1 and isinstance(channels, int):
        extra = -channels % (NUMBER_RUN if channels <= NUMBER_RUN else HALF_RUN)
    # With whole runs of channels it loads much faster, which repays a copy if it has a window.
    repays = is_large and extra and channels != 1 and sizes.product(weights.shape[2:]) != 1
    if not repays and (innermost == [1] or same_layout(x.shape, orders[x], wanted)):
        return conv
    if extra:
        widths = [(0, extra)] + [(0, 0)] * (conv.rank - 2)
        x, weights = views.pad(x, widths), views.pad(weights, widths)
    return with_inputs(conv, [pack(x, wanted), weights])


def _in_whole_runs(
    product: Value, orders: Orders, guess: Callable[[Value, Size], int]
) -> Value | None:
    """Pad a large product whose rows do not start a run, such as one over 50,257 words.

    Otherwise its kernel would load or store every element by itself.
    """
    a, b = product.inputs
    if product.rank != 2 or product.dtype.itemsize != 2 or b.source is Source.CONSTANTS:
        return None
    extents = (a.shape[0], *b.shape)
    if min(guess(product, size) for size in extents) < _SIDE_WORTH_PADDING:
        return None
    innermost = {orders[a][-1], 1 + orders[b][-1], 2}
    more = [
        -size % HALF_RUN if axis in innermost and isinstance(size, int) else 0
        for axis, size in enumerate(extents)
    ]
    if not any(more):
        return None

    def padded(x: Value, extra: Sequence[int]) -> Value:
        """In the order of memory, so that the products which read its transpose share the copy."""
        order = orders[x]
        wider = views.pad(views.transpose(x, order), [(0, extra[axis]) for axis in order])
        return views.transpose(pack(wider, (0, 1)) if extra[order[-1]] else wider, order)

    whole = matrix.matmul(padded(a, more[:2]), padded(b, more[1:]))
    return views.strided(whole, (0, 0), (1, 1), product.shape)


def _rows_of_a_reshape(value: Value, orders: Orders) -> Value | None:
    """Exporters merge a group's channels and pixels into one axis, which channels-last lacks."""
    if value.inputs[0].op is not views.RESHAPE:
        return None
    x, axes = value.inputs[0].inputs[0], value.attrs["axes"]
    if axes != tuple(range(value.rank - len(axes), value.rank)) or x.rank < 3:
        return None
    if same_layout(x.shape, orders[x], row_major(x.rank)):
        return None
    rows = sizes.product(value.shape[: axes[0]]) if axes else 0
    groups = sizes.divide_exactly(rows, x.shape[0])
    each = None if groups is None else sizes.divide_exactly(x.shape[1], groups)
    if groups is None or each is None:
        return None
    grouped = views.reshape(x, (x.shape[0], groups, each, *x.shape[2:]))
    attrs = {**value.attrs, "axes": tuple(range(2, grouped.rank))}
    normal = value.graph.add(value.op, [grouped], value.dtype, grouped.shape, **attrs)
    return views.reshape(normal, value.shape)


def _along_keys(attention: Value, orders: Orders) -> Value:
    """Copy each mask or bias that heads share, unless its kernel could load runs of it as it is."""

    def packed(x: Value) -> Value:
        base = base_of(x)
        is_gathered = base.op is indexing.TAKE and base.size != x.size
        if not is_gathered:
            return x
        index: Shape = tuple(Index(f"i{axis}", size) for axis, size in enumerate(x.shape))
        view, key = x, index[-1]
        while view is not base and view.op.index is not None:
            index, view = view.op.index(view, index), view.inputs[0]
        order = sorted(orders[base], key=lambda axis: view is base and index[axis] == key)
        return with_base(x, pack(base, tuple(order)))

    return with_inputs(attention, [*attention.inputs[:3], *map(packed, attention.inputs[3:])])


def _packed_for_steps(layer: Value, *numbers: int) -> Value:
    """A recurrence's steps wait for one another, so these inputs are computed beforehand."""
    inputs = [*layer.inputs]
    for number in numbers:
        if (x := inputs[number]).source is Source.INPUTS and x.op is not INPUT:
            inputs[number] = pack(x, row_major(x.rank))
    return with_inputs(layer, inputs)


def _has_whole_zeros(coding: codes.Coding) -> bool:
    if coding.affine.zero is None:
        return True
    zeros = coding.affine.zero.value
    if (number := elementwise.constant_number(zeros)) is not None:
        return number in range(256)
    return all(x.dtype in dtypes.INTEGERS for x in walk([derivation_of(zeros)]) if not x.inputs)


def lay_out(
    outputs: Sequence[Value],
    fp16: bool,
    cooperative: Callable[[DType], bool],
    fragments: Callable[[DType], bool],
    decodes: Callable[[], bool],
    hinted: bool,
) -> list[Value]:
    """`cooperative` and `fragments` say which meta-commands products of a type will run on, and
    `decodes` whether those with quantised weights run on fragments too.

    Unless it is `hinted`, the result does not depend on the sizes that happened to come first.
    """
    orders = Orders()

    def guess(value: Value, size: Size) -> int:
        return (value.graph.guards.example(size) or 0) if hinted or isinstance(size, int) else 0

    def positions(conv: Value) -> int:
        return guess(conv, sizes.product((conv.shape[0], *conv.shape[2:])))

    def multiplied(x: Value) -> DType:
        return dtypes.float16 if fp16 and x.dtype == dtypes.float32 else x.dtype

    def second_operand(value: Value) -> Value:
        weights, is_conv = value.inputs[1], value.op is convolution.CONV
        constant = weights.source is Source.CONSTANTS
        if constant and any(x.op is PACK for x in walk([weights])):  # its loader dequantises it
            coding = (
                None
                if is_conv or multiplied(weights) != dtypes.float16
                else codes.coding_of(weights)
            )
            is_packed = coding is not None and _has_whole_zeros(coding) and decodes()
            return codes.packed(weights, coding) if coding and is_packed else weights
        depthwise, dtype = is_conv and is_depthwise(value), multiplied(weights)
        product = product_of(value)
        reused = guess(value, product.rows) >= _ROWS_WORTH_PACKING
        # That kernel's first operand must lie along the depth, which a weight gradient's does not.
        reused = reused and orders[value.inputs[0]][-1] == value.rank - 1
        fixed = all(isinstance(size, int) and size > 0 for size in weights.shape)
        is_layer = value.op is not matrix.MATMUL or (value.rank == 2 and (constant or reused))
        if fixed and is_layer and not depthwise and fragments(dtype):
            return as_weights(value, fragment.packed(matrices_of(value)))

        # Packed tiles keep the depth innermost; scalar ones keep the columns there.
        along_depth = not depthwise and ("widen" in value.attrs or cooperative(dtype))
        if is_conv:
            order = channels_last(value.rank)
            return pack(weights, order if along_depth else (*order[1:], 0))
        if value.rank == 2 and constant:
            return pack(weights, (1, 0) if along_depth else (0, 1))
        return weights

    def narrowable(x: Value) -> Value:
        """An input keeps its type, so it takes a copy to multiply it in float16."""
        base = base_of(x)
        is_narrowed = base.op is INPUT and multiplied(base) != base.dtype
        if is_narrowed and cooperative(dtypes.float16):
            return with_base(x, pack(base, orders[base]))
        return x

    def rule(value: Value) -> Value:
        if value.op is convolution.CONV:
            value = _channels_last(value, orders, positions(value) >= _POSITIONS_WORTH_PADDING)
        operands = list(matrix_operands(value))
        if len(operands) == 2:
            operands[1] = second_operand(value)
        return with_inputs(value, [*map(narrowable, operands), *value.inputs[len(operands) :]])

    def prepared(value: Value) -> Value | None:
        if value.op is attend.ATTENTION:
            return _along_keys(value, orders)
        if value.op is RECURRENT:
            return _packed_for_steps(value, 1)
        if value.op is ADJOINT:
            return _packed_for_steps(value, 0, 1)
        if value.op is norms.NORMALIZE:
            return _rows_of_a_reshape(value, orders)
        if value.op is convolution.CONV:
            return with_taps_as_filters(value) if positions(value) >= FEWEST_POSITIONS else None
        return _in_whole_runs(value, orders, guess) if value.op is matrix.MATMUL else None

    return rewrite(rewrite(outputs, prepared), rule)
