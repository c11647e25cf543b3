"""The operators of the domain com.microsoft on weights that are quantised in blocks."""

import numpy as np

from anygpu import ops
from anygpu.errors import UnsupportedError
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Source, Value
from anygpu.onnx import host
from anygpu.onnx.operators.microsoft import MICROSOFT, plus
from anygpu.onnx.operators.microsoft_attention import refuse
from anygpu.onnx.registry import choose, operator
from anygpu.ops._checks import axis_of
from anygpu.ops.matrix import swap_last
from anygpu.ops.quantization import unpack_bits


def _dequantize_blocks(
    packed: Value, scales: Value, zeros: Value | None, bits: int, block_size: int
) -> Value:
    """Bytes of codes along the last axis, with a scale and a zero point for each block."""
    choose("bits", bits, dict.fromkeys([2, 4, 8]))
    if packed.source is Source.CONSTANTS and packed.shape[-1] % 4 == 0:  # a word is one load
        packed = packed.graph.constant(np.ascontiguousarray(host.array_of(packed)).view("<u4"))
    codes = ops.cast(unpack_bits(packed, bits), scales.dtype)
    length, blocks = codes.shape[-1], scales.shape[-1]
    codes = ops.pad(codes, [(0, blocks * block_size - length)])
    codes = ops.reshape(codes, (*scales.shape, block_size))
    if zeros is not None and zeros.dtype == dtypes.uint8:
        zeros = ops.cast(ops.narrow(unpack_bits(zeros, bits), -1, 0, blocks), scales.dtype)
    y = (codes - (1 << (bits - 1) if zeros is None else zeros[..., None])) * scales[..., None]
    return ops.narrow(ops.reshape(y, (*scales.shape[:-1], blocks * block_size)), -1, 0, length)


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,  # the least that is allowed
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    refuse(g_idx=g_idx, weight_prepacked=weight_prepacked)
    b, scales = ops.reshape(b, (N, -1)), ops.reshape(scales, (N, sizes.ceil_divide(K, block_size)))
    zeros = None if zeros is None else ops.reshape(zeros, (N, -1))
    weights = ops.narrow(_dequantize_blocks(b, scales, zeros, bits, block_size), 1, 0, K)
    return plus(a @ swap_last(weights), bias)


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_blocks(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    axes = axis_of(gather_axis, table.rank), axis_of(quantize_axis, table.rank)
    if table.dtype != dtypes.uint8 or table.rank < 2 or axes != (0, table.rank - 1):
        raise UnsupportedError("only rows of uint8, quantised along the last axis, are implemented")
    table, scales = ops.gather(table, indices), ops.gather(scales, indices)
    zeros = None if zeros is None else ops.gather(zeros, indices)
    return _dequantize_blocks(table, scales, zeros, bits, block_size)
