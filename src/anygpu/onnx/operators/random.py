"""Random numbers and dropout. ONNX fixes their distributions, but not the numbers themselves."""

import math
import zlib
from collections.abc import Sequence

from anygpu import ops
from anygpu.errors import InputError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.onnx import host
from anygpu.onnx.registry import Context, operator


def _key(context: Context, seed: float | None) -> Value:
    """A node with a seed gives the same numbers in every run. Any other has a stream of its own."""
    if seed is None:
        words = [context.seed(), zlib.crc32(context.name.encode(errors="replace")) >> 1]
    else:
        words = [zlib.crc32(repr(seed).encode()) >> 1, 0]
    return ops.cast(context.graph.size_tensor(words, [2], dtypes.int32), dtypes.uint32)


def _type(code: int | None, like: Value) -> DType:
    return like.dtype if code is None else host.dtype_of(code)


def _uniform(key: Value, shape: Sequence[Size], dtype: DType, low: float, high: float) -> Value:
    return ops.random_uniform(key, shape, dtype) * (high - low) + low


@operator("RandomUniform")
def random_uniform(
    *,
    context: Context,
    shape: tuple[int, ...],
    dtype: int = 1,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Value:
    return _uniform(_key(context, seed), shape, host.dtype_of(dtype), low, high)


@operator("RandomUniformLike")
def random_uniform_like(
    x: Value,
    *,
    context: Context,
    dtype: int | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Value:
    return _uniform(_key(context, seed), x.shape, _type(dtype, x), low, high)


@operator("RandomNormal")
def random_normal(
    *,
    context: Context,
    shape: tuple[int, ...],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return ops.random_normal(_key(context, seed), shape, host.dtype_of(dtype)) * scale + mean


@operator("RandomNormalLike")
def random_normal_like(
    x: Value,
    *,
    context: Context,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return ops.random_normal(_key(context, seed), x.shape, _type(dtype, x)) * scale + mean


@operator("Bernoulli")
def bernoulli(
    p: Value, *, context: Context, dtype: int | None = None, seed: float | None = None
) -> Value:
    drawn = ops.random_uniform(_key(context, seed), p.shape) < ops.cast(p, dtypes.float32)
    return ops.cast(drawn, _type(dtype, p))


@operator("Multinomial")
def multinomial(
    logits: Value,
    *,
    context: Context,
    dtype: int = 6,
    sample_size: int = 1,
    seed: float | None = None,
) -> Value:
    if logits.rank != 2:
        raise InputError(f"expected (batch, classes), but got {list(logits.shape)}")
    batch, classes = logits.shape
    uniform = ops.random_uniform(_key(context, seed), (batch, sample_size, classes))
    # The largest logit plus Gumbel noise is a sample. Finite noise cannot revive a logit of -inf.
    gumbel = -ops.log(-ops.log(ops.maximum(uniform, math.ulp(1))))
    drawn = ops.argmax(ops.cast(logits, dtypes.float32)[:, None] + gumbel, -1)
    return ops.cast(drawn, host.dtype_of(dtype))


@operator("Dropout", since=7)
def inference_dropout(x: Value, *, context: Context, ratio: float = 0.5) -> list[Value]:
    return [x, ops.full(x.graph, x.shape, 1, x.dtype if context.opset < 10 else dtypes.bool_)]


@operator("Dropout", since=12)
def dropout(
    x: Value,
    ratio: Value | None = None,
    training: Value | None = None,
    *,
    context: Context,
    seed: int | None = None,
) -> list[Value]:
    if training is None or host.constant_of(training) == 0:
        return inference_dropout(x, context=context)
    ratio = x.graph.constant(0.5) if ratio is None else ops.reshape(ratio, ())
    ratio = ops.where(ops.reshape(training, ()), ops.cast(ratio, dtypes.float32), 0)
    kept = ops.random_uniform(_key(context, seed), x.shape) >= ratio
    return [ops.where(kept, x * ops.cast(1 / (1 - ratio), x.dtype), 0), kept]
