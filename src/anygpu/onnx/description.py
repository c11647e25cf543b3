"""Reads what a model says about itself, its inputs and its outputs."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import onnx
import onnx_ir

from anygpu.errors import InputError
from anygpu.module.interface import Kind, ModelInfo, TensorInfo

Dimension: TypeAlias = onnx.TensorShapeProto.Dimension

_KINDS: dict[str | None, Kind] = {
    "sequence_type": "sequence",
    "map_type": "map",
    "optional_type": "optional",
}


def text(string: str | bytes) -> str:
    """Protocol Buffers gives bytes for a string that is not UTF-8."""
    return string.decode(errors="backslashreplace") if isinstance(string, bytes) else string


def model_info(proto: onnx.ModelProto, opsets: Mapping[str, int]) -> ModelInfo:
    producer = f"{text(proto.producer_name)} {text(proto.producer_version)}".strip()
    name, description = text(proto.graph.name), text(proto.doc_string or proto.graph.doc_string)
    return ModelInfo(
        name, description, producer, text(proto.domain), proto.model_version, dict(opsets)
    )


def metadata_of(proto: onnx.ModelProto) -> dict[str, str]:
    return {text(entry.key): text(entry.value) for entry in proto.metadata_props}


def _element(number: int) -> str:
    known = number in onnx.TensorProto.DataType.values()
    return onnx.TensorProto.DataType.Name(number).lower() if known else str(number)


def type_text(proto: onnx.TypeProto) -> str:
    match proto.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({_element(proto.tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({type_text(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_text(proto.optional_type.elem_type)})"
        case "map_type":
            key, value = proto.map_type.key_type, proto.map_type.value_type
            return f"map({_element(key)},{type_text(value)})"
    return ""


def tensor_info(value: onnx_ir.Value) -> TensorInfo:
    def size(dimension: int | onnx_ir.SymbolicDim) -> int | str | None:
        if isinstance(dimension, int):
            return dimension if dimension >= 0 else None
        return None if dimension.value in (None, "", "?") else str(dimension.value)

    typed = isinstance(value.type, onnx_ir.TensorType) and value.dtype
    dtype = value.dtype.numpy() if typed and value.dtype else None
    shape = None if value.shape is None or not typed else tuple(map(size, value.shape))
    return TensorInfo(value.name or "", dtype, shape)


def declared_info(
    value: onnx_ir.Value, declared: onnx.ValueInfoProto, fixed: Mapping[str, int]
) -> TensorInfo:
    """For the model's own inputs and outputs, whose declarations say more."""
    info = tensor_info(value)
    shape = info.shape and tuple(fixed.get(x, x) if isinstance(x, str) else x for x in info.shape)
    kind = _KINDS.get(declared.type.WhichOneof("value"), "tensor")
    if kind == "tensor" and text(declared.type.denotation).upper() == "IMAGE":
        kind = "image"
    return TensorInfo(
        info.name, info.dtype, shape, kind, type_text(declared.type), text(declared.doc_string)
    )


def maps_in(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    """The declarations that have a map in their type."""
    for declared in (*graph.input, *graph.output, *graph.value_info):
        if not declared.type.HasField("tensor_type") and "map(" in type_text(declared.type):
            yield declared


def _count(what: str, given: object) -> int:
    try:
        count = operator.index(given)  # type: ignore[arg-type]
    except TypeError:
        count = -1
    if count < 0 or isinstance(given, bool):
        raise InputError(f"{what} must be a whole number, but is {given!r}")
    return count


def fix_sizes(
    graph: onnx.GraphProto, sizes: Mapping[str, int], batch: int | None
) -> dict[str, int]:
    """Write numbers into the inputs' shapes. Returns the number that each name now stands for."""
    if not isinstance(sizes, Mapping):
        raise InputError(f"sizes maps the names of dimensions to numbers, but is {sizes!r}")
    weights = {weight.name for weight in graph.initializer}
    shapes = {x.name: x.type.tensor_type.shape.dim for x in graph.input if x.name not in weights}
    names = list(dict.fromkeys(x.dim_param for shape in shapes.values() for x in shape))
    names = [name for name in names if name not in ("", "?")]
    fixed = {name: _count(f"the size {name!r}", size) for name, size in sizes.items()}
    if unknown := [name for name in fixed if name not in names]:
        raise InputError(f"the model's inputs have no size {unknown[0]!r}; they have {names}")

    if batch is not None:
        _fix_batch(shapes, _count("batch", batch), fixed)
    for dimension in (x for shape in shapes.values() for x in shape if x.dim_param in fixed):
        dimension.dim_value = fixed[dimension.dim_param]
    return fixed


def _fix_batch(
    shapes: Mapping[str, Sequence[Dimension]], batch: int, fixed: dict[str, int]
) -> None:
    """The batch is the axis that is marked so, or else the first."""
    axes = [
        next((x for x in shape if x.denotation.upper() == "DATA_BATCH"), shape[0])
        for shape in shapes.values()
        if shape
    ]
    free = [x for x in axes if not x.HasField("dim_value") or x.dim_value < 0]
    if not free and all(x.dim_value != batch for x in axes):
        has = f"is fixed at {axes[0].dim_value}" if axes else "is not among its inputs' sizes"
        raise InputError(f"the batch cannot be {batch}: the model's {has}")
    for axis in free:
        if axis.dim_param not in ("", "?") and fixed.setdefault(axis.dim_param, batch) != batch:
            other = fixed[axis.dim_param]
            raise InputError(f"batch is {batch}, but sizes makes {axis.dim_param!r} {other}")
        axis.dim_value = batch
