"""Constants, sizes and tensors made from them."""

import numpy as np

from anygpu import ops
from anygpu.errors import InputError, ModelError
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Source, Value
from anygpu.ir.sizes import Size
from anygpu.onnx import host
from anygpu.onnx.registry import Context, operator
from anygpu.ops import elementwise


@operator("Constant")
def constant(
    *,
    context: Context,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
    value_int: int | None = None,
    value_ints: tuple[int, ...] | None = None,
) -> Value:
    forms = [
        (value, None),
        (value_float, dtypes.float32),
        (value_floats, dtypes.float32),
        (value_int, dtypes.int64),
        (value_ints, dtypes.int64),
    ]
    given = [(data, dtype) for data, dtype in forms if data is not None]
    if len(given) != 1:
        raise ModelError(f"it needs one value, but has {len(given)}")
    return context.graph.constant(*given[0])


@operator("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Array | None = None) -> Value:
    fill = shape.graph.constant(np.float32(0) if value is None else value)
    return ops.broadcast_to(ops.reshape(fill, ()), host.sizes_of(shape))


@operator("Shape")
def shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    items = x.shape[start:end]
    return x.graph.size_tensor(items, [len(items)], dtypes.int64)


@operator("Size")
def size(x: Value) -> Value:
    return x.graph.size_tensor([x.size], [], dtypes.int64)


def _whole(x: Value) -> Size | None:
    """A scalar as a size, if it is an integer or plainly a float that holds one."""
    if x.dtype in dtypes.INTEGERS:
        return host.size_of(x)
    if x.op is elementwise.CAST and x.source is Source.SIZES and x.dtype.itemsize >= 4:
        return _whole(x.inputs[0])
    number = host.constant_of(x)
    return int(number) if number is not None and float(number).is_integer() else None


@operator("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    graph, dtype, wide = start.graph, start.dtype, dtypes.widened(start.dtype)
    first, last, step = map(_whole, (start, limit, delta))
    start, limit, delta = (ops.cast(ops.reshape(x, ()), wide) for x in (start, limit, delta))
    if step == 0:
        raise InputError("the step of a range cannot be 0")
    if first is None or last is None or step is None:
        steps = ops.ceil(elementwise.divide_exact(limit - start, delta))
        count = host.size_of(ops.cast(ops.maximum(steps, 0), dtypes.int64))
    else:
        span, stride = (
            (last - first, step) if graph.guards.at_most(1, step) else (first - last, -step)
        )
        count = sizes.ceil_divide(sizes.maximum(span, 0), stride)
    values = ops.iota(graph, count, wide)
    values = values if step == 1 else values * delta
    return ops.cast(values if first == 0 else values + start, dtype)


@operator("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    if x.rank != 2:
        raise InputError(f"expected a matrix, but got {list(x.shape)}")
    return ops.eye(x.graph, x.shape, x.dtype if dtype is None else host.dtype_of(dtype), offset=k)


@operator("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    count = (
        host.size_of(depth) if depth.dtype in dtypes.INTEGERS else int(host.array_of(depth).item())
    )
    indices = indices if indices.dtype in dtypes.INTEGERS else ops.cast(indices, dtypes.int64)
    return ops.one_hot(indices, count, values, axis=axis)
