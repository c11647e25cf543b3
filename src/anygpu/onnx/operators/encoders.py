"""Categories that are numbers. Those that are strings are looked up by `onnx.formatting`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from anygpu import ops
from anygpu.errors import ModelError, UnsupportedError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Value
from anygpu.onnx.operators.convolution import Ints
from anygpu.onnx.registry import grouped, operator
from anygpu.onnx.scores import ML, Floats, Strings
from anygpu.ops.indexing import take, wrap_index

# Keys index a table directly while it has at most this many entries, or this many for each key.
_SHORT_TABLE, _ENTRIES_A_KEY = 1024, 8

UNKNOWN_CATEGORY = "its input has a category that it does not know"


def _given(what: str, floats: Floats, ints: Ints, strings: Strings, tensor: Array | None) -> Array:
    lists: Any = ((floats, np.float32), (ints, np.int64), (strings, object))
    found = [np.array(items, dtype) for items, dtype in lists if items]
    found += [] if tensor is None else [tensor.ravel()]
    if len(found) != 1:
        raise ModelError(f"it needs one list of {what}, but has {len(found)}")
    return found[0]


@dataclass(frozen=True)
class Encoding:
    """LabelEncoder's attributes."""

    keys_floats: Floats = ()
    keys_int64s: Ints = ()
    keys_strings: Strings = ()
    keys_tensor: Array | None = None
    values_floats: Floats = ()
    values_int64s: Ints = ()
    values_strings: Strings = ()
    values_tensor: Array | None = None
    default_float: float = -0.0
    default_int64: int = -1
    default_string: str = "_Unused"
    default_tensor: Array | None = None
    classes_strings: Strings = ()  # opset 1 maps between these and their positions

    def table(self) -> tuple[Array, Array]:
        """The keys, and their values followed by the default."""
        keys = _given(
            "keys", self.keys_floats, self.keys_int64s, self.keys_strings, self.keys_tensor
        )
        values = _given(
            "values",
            self.values_floats,
            self.values_int64s,
            self.values_strings,
            self.values_tensor,
        )
        if len(keys) != len(values):
            raise ModelError(f"it has {len(keys)} keys, but {len(values)} values")
        defaults = {"f": self.default_float, "O": self.default_string}
        default = defaults.get(values.dtype.kind, self.default_int64)
        default = default if self.default_tensor is None else self.default_tensor.item()
        return keys, np.append(values, np.array([default], values.dtype))


def _bits(x: Value) -> Value:
    """Integers that are equal where the floats are, or where both are NaN."""
    bits = ops.bitcast(x, f"int{8 * x.dtype.itemsize}")
    return ops.where(ops.is_nan(x), -1, ops.where(ops.equal(x, 0), 0, bits))


def _look_up(x: Value, keys: Array, values: Array) -> Value:
    """`keys` are sorted integers, and `values` end with one for all else."""
    graph, low, high = x.graph, int(keys[0]), int(keys[-1])
    if high - low < max(_SHORT_TABLE, _ENTRIES_A_KEY * len(keys)):
        table = np.full(high - low + 2, values[-1])
        table[keys - keys[0]] = values[:-1]
        at = ops.where((x >= low) & (x <= high), ops.cast(x - low, dtypes.int32), len(table) - 1)
        return take(graph.constant(table), at, 0)

    at, left = ops.full(graph, x.shape, 0, dtypes.int32), len(keys)
    sorted_keys = graph.constant(keys)
    while left > 1:
        middle = at + left // 2
        at, left = ops.where(take(sorted_keys, middle, 0) <= x, middle, at), left - left // 2
    at = ops.where(ops.equal(take(sorted_keys, at, 0), x), at, len(keys))
    return take(graph.constant(values), at, 0)


@operator("LabelEncoder", domain=ML)
@grouped
def label_encoder(x: Value, *, encoding: Encoding) -> Value:
    keys, values = encoding.table()
    if (keys.dtype in dtypes.FLOATS) != (x.dtype in dtypes.FLOATS) or not keys.size:
        raise ModelError(f"its {len(keys)} keys of {keys.dtype} do not fit an input of {x.dtype}")
    wide = np.result_type(x.dtype, keys.dtype, "i4" if x.dtype in dtypes.INTEGERS else "f4")
    x, keys = ops.cast(x, wide), keys.astype(wide)
    if wide in dtypes.FLOATS:
        x, keys = _bits(x), np.where(np.isnan(keys), -1, (keys + 0).view(f"i{wide.itemsize}"))
    keys, from_end = np.unique(keys[::-1], return_index=True)  # the last of equal keys counts
    values = np.append(values[-2::-1][from_end], values[-1:])
    # As integers, the values are safe from being stored in float16.
    return ops.bitcast(_look_up(x, keys, values.view(f"i{values.itemsize}")), values.dtype)


@operator("OneHotEncoder", domain=ML)
def one_hot_encoder(
    x: Value, *, cats_int64s: Ints = (), cats_strings: Strings = (), zeros: int = 1
) -> Value:
    if cats_strings or not cats_int64s:
        raise UnsupportedError("its input is numbers, but its categories are not")
    wanted = np.array(cats_int64s, np.int64)
    categories = wanted.astype(x.dtype)
    x = ops.trunc(x) if x.dtype in dtypes.FLOATS else x
    hot = ops.equal(x[..., None], x.graph.constant(categories))
    hot &= x.graph.constant(categories.astype(np.int64) == wanted)  # or no input can be that one
    if not zeros:
        unknown = ops.cast(~ops.reduce_max(hot, -1, keepdims=True), dtypes.int32)
        hot &= ops.equal(wrap_index(unknown, 1, fault=UNKNOWN_CATEGORY), 0)
    return ops.cast(hot, dtypes.float32)
