"""Nodes that only look up, move or format strings and maps, which no device can hold.

They run on the host and are no fallback, so nothing here may do arithmetic. Each function takes a
node's attributes, and returns what to call with its inputs on each run.
"""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir

from anygpu import limits
from anygpu.errors import InputError, ModelError, UnsupportedError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Graph
from anygpu.onnx import host
from anygpu.onnx.bounds import check_elements
from anygpu.onnx.nodes import attributes_of, import_node
from anygpu.onnx.operators.convolution import Ints
from anygpu.onnx.operators.encoders import UNKNOWN_CATEGORY, Encoding
from anygpu.onnx.registry import choose, grouped
from anygpu.onnx.scores import ML, Strings, class_count

_CLASSIFIERS = {(ML, f"{kind}Classifier") for kind in ("Linear", "SVM", "TreeEnsemble")}
_MOVES = {
    (ML, "ArrayFeatureExtractor"),
    *(("", name) for name in ("Concat", "Expand", "Flatten", "Gather", "GatherElements")),
    *(("", name) for name in ("Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose")),
    *(("", name) for name in ("Unsqueeze", "Where")),
}
# They take or give a string or a map whatever their attributes.
ALWAYS = {(ML, name) for name in ("CastMap", "CategoryMapper", "DictVectorizer", "ZipMap")}


class Formatter(NamedTuple):
    run: Callable[..., Any]  # gives the output, or a tuple of several
    numeric: bool = False  # whether that is for the device to go on with


_COPY = Formatter(lambda x: x.copy())


def is_text(data: object) -> bool:
    """Whether this is strings, a map or a list of maps."""
    if isinstance(data, np.ndarray):
        return data.dtype.kind in "OU"
    return isinstance(data[0] if isinstance(data, list) and data else data, Mapping)


def _positions(keys: Sequence[Any]) -> Callable[[Array], Array]:
    """Finds each element among the keys, or gives their number."""
    places = {key: place for place, key in enumerate(keys)}
    nans = [place for key, place in places.items() if key != key]

    def find(x: Array) -> Array:
        found = map(places.get, x.ravel().tolist(), itertools.repeat(len(keys)))
        positions = np.fromiter(found, np.intp, x.size).reshape(x.shape)
        return np.where(x != x, nans[-1], positions) if nans else positions

    return find


def _at(table: Array, positions: Array) -> Array:
    return table[positions.ravel()].reshape(positions.shape + table.shape[1:])


def _look_up(keys: Sequence[Any], values: Array) -> Formatter:
    """`values` end with the default."""
    if len(values) != len(keys) + 1:
        raise ModelError(f"it has {len(keys)} keys, but {len(values) - 1} values")
    find = _positions(keys)
    return Formatter(lambda x: _at(values, find(x)), not is_text(values))


def _category_mapper(
    text: bool,
    *,
    cats_int64s: Ints = (),
    cats_strings: Strings = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Formatter:
    if text:
        return _look_up(cats_strings, np.array([*cats_int64s, default_int64], np.int64))
    return _look_up(cats_int64s, np.array([*cats_strings, default_string], object))


@grouped
def _label_encoder(text: bool, *, encoding: Encoding) -> Formatter | None:
    if classes := encoding.classes_strings:
        return _category_mapper(
            text,
            cats_int64s=tuple(range(len(classes))),
            cats_strings=classes,
            default_int64=encoding.default_int64,
            default_string=encoding.default_string,
        )
    keys, values = encoding.table()
    return _look_up(keys.tolist(), values) if is_text(keys) or is_text(values) else None


def _one_hot_encoder(
    text: bool, *, cats_int64s: Ints = (), cats_strings: Strings = (), zeros: int = 1
) -> Formatter | None:
    find, count = _positions(cats_strings), len(cats_strings)

    def run(x: Array) -> Array:
        positions = find(x)
        if not zeros and (positions == count).any():
            raise InputError(f"{UNKNOWN_CATEGORY}: {x[positions == count][0]!r}")
        hot: Array = positions[..., None] == np.arange(count)
        return hot.astype(np.float32)

    return Formatter(run, numeric=True) if text and cats_strings else None


def _zip_map(
    text: bool, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()
) -> Formatter:
    count = class_count(classlabels_int64s, classlabels_strings)
    keys = classlabels_int64s or classlabels_strings

    def run(x: Array) -> list[dict[Any, float]]:
        if x.ndim not in (1, 2) or x.shape[-1] != count:
            raise InputError(f"it has {count} class labels, but its input is {list(x.shape)}")
        return [dict(zip(keys, row, strict=True)) for row in x.reshape(-1, count).tolist()]

    return Formatter(run)


def _row(given: object, keys: Sequence[Any], dtype: np.dtype[Any]) -> Array:
    """A map's values in the order of `keys`, with zeros or empty strings for those it lacks."""
    if not isinstance(given, Mapping):
        raise InputError(f"its input must be a dict, but is {type(given).__name__}")
    blank = "" if dtype.kind == "O" else 0
    return _convert(np.array([[given.get(key, blank) for key in keys]], object), dtype)


def _dict_vectorizer(
    text: bool,
    *,
    int64_vocabulary: Ints = (),
    string_vocabulary: Strings = (),
    node: onnx_ir.Node,
) -> Formatter:
    dtype = (node.outputs[0].dtype or onnx_ir.DataType.FLOAT).numpy()
    keys = int64_vocabulary or string_vocabulary
    return Formatter(lambda given: _row(given, keys, dtype), dtype.kind != "O")


def _cast_map(
    text: bool, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Formatter:
    types = {"TO_FLOAT": dtypes.float32, "TO_INT64": dtypes.int64}
    dtype = choose("cast_to", cast_to, types)
    dense = choose("map_form", map_form, {"DENSE": True, "SPARSE": False})
    check_elements([max_map], limits.MOST_TABLE_ELEMENTS)
    return Formatter(lambda x: _row(x, sorted(x) if dense else range(max_map), dtype), numeric=True)


def _convert(x: Array, dtype: np.dtype[Any]) -> Array:
    try:
        return x.astype(str).astype(object) if dtype.kind == "O" else x.astype(dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"its input cannot be read as {dtype}: {error}") from None


def _cast(text: bool, *, to: int, saturate: int = 1, round_mode: str = "up") -> Formatter | None:
    if not text:
        return None
    dtype = np.dtype(object) if to == onnx_ir.DataType.STRING else host.dtype_of(to)
    if dtype == dtypes.bool_:
        raise UnsupportedError("strings cannot become bool")
    return Formatter(lambda x: _convert(x, dtype), numeric=dtype.kind != "O")


def _identity(text: bool) -> Formatter | None:
    return _COPY if text else None


def _move(node: onnx_ir.Node, opsets: Mapping[str, int]) -> Formatter:
    """The node's own operator says where each string goes, by moving their numbers."""

    def run(*inputs: Array | None) -> tuple[Array, ...]:
        graph, strings, values = Graph(), np.empty(0, object), []
        for x in inputs:
            if x is not None and is_text(x):
                numbers = np.arange(len(strings), len(strings) + x.size).reshape(x.shape)
                strings, x = np.append(strings, x), numbers
            values.append(None if x is None else graph.constant(x))
        results = import_node(graph, node, values, opsets)
        return tuple(_at(strings, host.array_of(x)) for x in results if x is not None)

    return Formatter(run)


# Each is told whether the node reads text, and gives None if the node is the device's.
_FORMATTERS: dict[tuple[str, str], Callable[..., Formatter | None]] = {
    ("", "Cast"): _cast,
    ("", "Identity"): _identity,
    (ML, "CastMap"): _cast_map,
    (ML, "CategoryMapper"): _category_mapper,
    (ML, "DictVectorizer"): _dict_vectorizer,
    (ML, "LabelEncoder"): _label_encoder,
    (ML, "OneHotEncoder"): _one_hot_encoder,
    (ML, "ZipMap"): _zip_map,
}


def formatter_of(node: onnx_ir.Node, text: bool, opsets: Mapping[str, int]) -> Formatter | None:
    """How the host runs the node, if it is one of these. `text` tells if an input `is_text`."""
    name = (node.domain, node.op_type)
    if name in _MOVES and text:
        return _move(node, opsets)
    if name not in _FORMATTERS or not (text or node.domain):
        return None
    if len(node.inputs) != 1 or node.inputs[0] is None:
        raise ModelError("it needs one input")
    signature = inspect.signature(_FORMATTERS[name])
    own = {"node": node} if "node" in signature.parameters else {}
    return _FORMATTERS[name](text, **attributes_of(node, signature) | own)


def labels_of(node: onnx_ir.Node) -> Array | None:
    """A classifier's labels."""
    if (node.domain, node.op_type) not in _CLASSIFIERS:
        return None
    lists = (x.value for name, x in node.attributes.items() if name.startswith("classlabels_"))
    labels = next(filter(None, lists))
    return np.array(labels, object if isinstance(labels[0], str) else np.int64)
