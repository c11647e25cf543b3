"""The operators of the domain com.microsoft on weights that are quantised in blocks."""

import functools

import numpy as np
import onnx_ir

from anygpu import ops
from anygpu.errors import ModelError, UnsupportedError
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Source, Value
from anygpu.onnx import host
from anygpu.onnx.operators.microsoft import MICROSOFT, plus, refuse
from anygpu.onnx.registry import Context, choose, operator
from anygpu.ops._checks import axis_of
from anygpu.ops.indexing import checked_index, take
from anygpu.ops.matrix import swap_last
from anygpu.ops.quantization import bit_fields, unpack_bits

_NIBBLES = (onnx_ir.DataType.INT4, onnx_ir.DataType.UINT4)

# What each code of bitsandbytes stands for, in units of its block's greatest magnitude.
_FP4 = [sign * x / 12 for sign in (1, -1) for x in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]


def dequantize_blocks(
    packed: Value,
    scales: Value,
    zeros: Value | None,
    bits: int,
    block_size: int,
    owners: Value | None = None,
) -> Value:
    """Bytes of codes along the last axis, with a scale and a zero point for each block.

    A block is a run of neighbours, unless `owners` has the block of each code.
    """
    choose("bits", bits, dict.fromkeys([2, 4, 8]))
    if packed.source is Source.CONSTANTS and packed.shape[-1] % 4 == 0:  # a word is one load
        packed = packed.graph.constant(np.ascontiguousarray(host.array_of(packed)).view("<u4"))
    codes = ops.cast(unpack_bits(packed, bits), scales.dtype)
    length, blocks, middle = codes.shape[-1], scales.shape[-1], 1 << (bits - 1)
    if zeros is not None and zeros.dtype == dtypes.uint8:
        zeros = ops.cast(ops.narrow(unpack_bits(zeros, bits), -1, 0, blocks), scales.dtype)
    if owners is not None:
        at, axis = checked_index(owners, blocks), scales.rank - 1
        codes = ops.narrow(codes, -1, 0, owners.size)
        zero = middle if zeros is None else take(zeros, at, axis)
        return (codes - zero) * take(scales, at, axis)
    codes = ops.pad(codes, [(0, blocks * block_size - length)])
    codes = ops.reshape(codes, (*scales.shape, block_size))
    y = (codes - (middle if zeros is None else zeros[..., None])) * scales[..., None]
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
    refuse(weight_prepacked=weight_prepacked)
    if a.graph.guards.equal(b.size, 0):  # a projection that is left out
        a.graph.guards.require_equal(a.shape[-1], K, f"{list(a.shape)} does not fit K = {K}")
        return plus(ops.full(a.graph, (*a.shape[:-1], N), 0, a.dtype), bias)
    b, scales = ops.reshape(b, (N, -1)), ops.reshape(scales, (N, sizes.ceil_divide(K, block_size)))
    zeros = None if zeros is None else ops.reshape(zeros, (N, -1))
    weights = ops.narrow(dequantize_blocks(b, scales, zeros, bits, block_size, g_idx), 1, 0, K)
    return plus(a @ swap_last(weights), bias)


def _normalised(
    x: Value, skip: Value | None, scale: Value | None, epsilon: float
) -> tuple[Value, Value]:
    total = plus(x, skip)
    return total if scale is None else ops.rms_norm(total, scale, epsilon=epsilon), total


@operator("MatMulNBitsQkv", domain=MICROSOFT)
def fused_projections(
    x: Value,
    skip: Value | None,
    scale: Value,
    q: Value,
    q_scales: Value,
    q_bias: Value | None,
    k: Value,
    k_scales: Value,
    k_bias: Value | None,
    v: Value,
    v_scales: Value,
    v_bias: Value | None = None,
    *,
    K: int,
    Nkv: int,
    Nq: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    epsilon: float = 1e-6,
) -> list[Value]:
    y, total = _normalised(x, skip, scale, epsilon)
    project = functools.partial(matmul_n_bits, y, K=K, block_size=block_size, bits=bits)
    parts = (q, q_scales, q_bias, Nq), (k, k_scales, k_bias, Nkv), (v, v_scales, v_bias, Nkv)
    return [*(project(b, scales, bias=bias, N=n) for b, scales, bias, n in parts), total]


@operator("MatMulNBitsMlp", domain=MICROSOFT)
def fused_gate(
    x: Value,
    skip: Value | None,
    scale: Value | None,
    gate: Value,
    gate_scales: Value,
    gate_bias: Value | None,
    up: Value,
    up_scales: Value,
    up_bias: Value | None = None,
    *,
    K: int,
    N: int,
    activation: str,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    epsilon: float = 1e-5,
) -> list[Value]:
    y, total = _normalised(x, skip, scale, epsilon)
    project = functools.partial(matmul_n_bits, y, K=K, N=N, block_size=block_size, bits=bits)
    gate, up = project(gate, gate_scales, bias=gate_bias), project(up, up_scales, bias=up_bias)
    return [choose("activation", activation, {"silu": ops.silu})(gate) * up, total]


@operator("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(
    a: Value,
    b: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,  # only keeps ONNX Runtime's optimisers away
    transB: int = 1,
) -> Value:
    """Blocks run on from row to row, and a byte's high nibble comes first."""
    levels = a.graph.table(choose("quant_type", quant_type, {0: _FP4, 1: _NF4}), absmax.dtype)
    codes = ops.reshape(bit_fields(b, 4)[..., ::-1], (-1,))
    codes = ops.cast(ops.narrow(codes, 0, 0, N * K), dtypes.int32)
    scales = ops.narrow(ops.repeat(ops.reshape(absmax, (-1,)), block_size, 0), 0, 0, N * K)
    weights = ops.reshape(take(levels, codes, 0) * scales, (N, K))
    return a @ (swap_last(weights) if transB else weights)


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_blocks(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    context: Context,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """An index that is out of range gives zeros."""
    axis, blocked = axis_of(gather_axis, table.rank), axis_of(quantize_axis, table.rank)
    if indices.dtype not in (dtypes.int32, dtypes.int64):
        raise ModelError(f"its indices must be int32 or int64, but are {indices.dtype}")
    inside = (indices >= -table.shape[axis]) & (indices < table.shape[axis])

    def rows(x: Value) -> Value:
        return ops.gather(x, ops.where(inside, indices, 0), axis)

    def spread_rows(x: Value) -> Value:
        spread = ops.narrow(ops.repeat(x, block_size, blocked), blocked, 0, table.shape[blocked])
        return rows(ops.broadcast_to(spread, table.shape))

    if context.input_types[0] in _NIBBLES:
        zeros = None if zeros is None else spread_rows(zeros)
        y = ops.dequantize(rows(table), spread_rows(scales), zeros)
    elif table.dtype == dtypes.uint8 and axis == 0 and 0 < blocked == table.rank - 1:
        zeros = None if zeros is None else rows(zeros)
        y = dequantize_blocks(rows(table), rows(scales), zeros, bits, block_size)
    else:
        raise UnsupportedError("it takes only int4, uint4, and uint8 in blocks along its rows")
    return ops.where(ops.reshape(inside, (*inside.shape, *(1,) * (table.rank - 1 - axis))), y, 0)
