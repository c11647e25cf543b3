"""Packs the operands of products the way that their kernels load them fastest."""

from collections.abc import Sequence

from anygpu.compiler.algebra import with_base
from anygpu.compiler.orders import Orders, channels_last, same_layout
from anygpu.compiler.precision import matrix_operands
from anygpu.ir import dtypes
from anygpu.ir.graph import INPUT, Source, Value
from anygpu.ir.rewrite import rewrite, with_inputs
from anygpu.kernels.codegen.tiles import HALF_RUN, NUMBER_RUN
from anygpu.kernels.matrix.depthwise import is_depthwise
from anygpu.kernels.problem import PACK, Order, base_of
from anygpu.ops import convolution, matrix, views


def pack(x: Value, order: Order, output: str | None = None) -> Value:
    return x.graph.add(PACK, [x], x.dtype, x.shape, order=order, output=output)


def lay_out(outputs: Sequence[Value], *, fp16: bool, cooperative: bool) -> list[Value]:
    """`cooperative` says whether float16 products will run on cooperative matrices."""
    orders = Orders()

    def weights_along_depth(value: Value) -> bool:
        """Cooperative tiles keep the depth innermost; scalar ones keep the columns there."""
        half = value.dtype == dtypes.float16 or (fp16 and value.dtype == dtypes.float32)
        return half and cooperative

    def convolution_operands(conv: Value) -> list[Value]:
        x, weights = conv.inputs
        wanted, channels = channels_last(conv.rank), x.shape[1]
        if not same_layout(x.shape, orders[x], wanted):
            # It has to be copied anyway, and with whole runs of channels it loads much faster.
            if conv.attrs["groups"] == 1 and isinstance(channels, int):
                extra = -channels % (NUMBER_RUN if channels <= NUMBER_RUN else HALF_RUN)
                widths = [(0, extra)] + [(0, 0)] * (conv.rank - 2)
                x, weights = views.pad(x, widths), views.pad(weights, widths)
            x = pack(x, wanted)
        along_depth = weights_along_depth(conv) and not is_depthwise(conv)
        return [x, pack(weights, wanted if along_depth else (*wanted[1:], 0))]

    def narrowable(x: Value) -> Value:
        """An input keeps its type, so it takes a copy to multiply it in float16."""
        base = base_of(x)
        if fp16 and cooperative and base.op is INPUT and base.dtype == dtypes.float32:
            return with_base(x, pack(base, orders[base]))
        return x

    def rule(value: Value) -> Value | None:
        operands = list(matrix_operands(value))
        if value.op is convolution.CONV:
            operands = convolution_operands(value)
        elif (
            value.op is matrix.MATMUL and value.rank == 2 and operands[1].source is Source.CONSTANTS
        ):
            operands[1] = pack(operands[1], (1, 0) if weights_along_depth(value) else (0, 1))
        return with_inputs(value, [*map(narrowable, operands), *value.inputs[len(operands) :]])

    return rewrite(outputs, rule)
