"""Finds the tensors' bytes in a model's file, so that they need not be parsed and copied.

Protocol Buffers cannot say where a field lies, so this walks the wire format down to the tensors.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import onnx
import onnx_ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import TensorProto

from anygpu.onnx.files import LARGEST_SMALL, MODEL

_VARINT, _BYTES = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def _fields(message: type, **types: str) -> dict[int, str]:
    numbered = message.DESCRIPTOR.fields_by_name  # type: ignore[attr-defined]
    return {numbered[name].number: kind for name, kind in types.items()}


_PATHS = {
    "model": _fields(onnx.ModelProto, graph="graph"),
    "graph": _fields(onnx.GraphProto, node="node", initializer="tensor"),
    "node": _fields(onnx.NodeProto, attribute="attribute"),
    "attribute": _fields(onnx.AttributeProto, t="tensor", g="graph"),
    "tensor": _fields(TensorProto, raw_data="raw", float_data="floats"),
}
_DESCRIPTIVE = {"dims", "data_type", "name", "doc_string", "metadata_props", "data_location"}


class Outline(NamedTuple):
    """A model whose large tensors have become references to its own file."""

    model: bytes
    small: dict[bytes, int]  # the offsets of the other tensors' bytes


def refer(tensor: TensorProto, location: str, offset: int, size: int) -> None:
    """Make it external data."""
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", size)):
        tensor.external_data.add(key=key, value=str(value))


def _varint(number: int) -> bytes:
    digits = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([*(digit | 0x80 for digit in digits[:-1]), digits[-1]])


class _Scanner:
    def __init__(self, data: memoryview) -> None:
        self._data = data
        self.small: dict[bytes, int] = {}

    def _number(self, at: int) -> tuple[int, int]:
        number = self._data[at]
        if number < 0x80:
            return number, at + 1
        number = 0
        for shift in range(0, 70, 7):
            number |= ((byte := self._data[at]) & 0x7F) << shift
            at += 1
            if byte < 0x80:
                return number, at
        raise DecodeError

    def _wanted(self, kind: str, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
        """Each such field's tag, and where it starts, where its contents do, and where it ends."""
        while at < end:
            tag, after = self._number(start := at)
            if tag & 7 == _BYTES:
                size, after = self._number(after)
                if (at := after + size) <= end and tag >> 3 in _PATHS[kind]:
                    yield tag, start, after, at
            else:
                at = (
                    self._number(after)[1] if tag & 7 == _VARINT else after + _FIXED_WIDTHS[tag & 7]
                )
        if at > end:
            raise DecodeError

    def _tensor(self, start: int, end: int) -> bytes | None:
        """One that is not plainly in order stays as it is, for the checks to describe."""
        data, fields = self._data, list(self._wanted("tensor", start, end))
        if len(fields) != 1:
            return None
        tag, field, first, last = fields[0]
        if last - first <= LARGEST_SMALL:
            self.small[bytes(data[first:last])] = first
            return None
        tensor = TensorProto.FromString(b"".join((data[start:field], data[last:end])))
        is_raw = _PATHS["tensor"][tag >> 3] == "raw"
        if (
            not {x.name for x, _ in tensor.ListFields()} <= _DESCRIPTIVE
            or tensor.data_location != TensorProto.DEFAULT
            or not (is_raw or tensor.data_type == TensorProto.FLOAT)
            or -(-math.prod(tensor.dims) * _bits(tensor.data_type) // 8) != last - first
        ):
            return None
        refer(tensor, MODEL, first, last - first)
        serialised: bytes = tensor.SerializeToString()
        return serialised

    def message(self, kind: str, start: int, end: int) -> bytes | None:
        """None if it stays as it is."""
        if kind == "tensor":
            return self._tensor(start, end)
        pieces: list[bytes | memoryview] = []
        for tag, field, first, last in self._wanted(kind, start, end):
            if (new := self.message(_PATHS[kind][tag >> 3], first, last)) is not None:
                pieces += self._data[start:field], _varint(tag), _varint(len(new)), new
                start = last
        return b"".join([*pieces, self._data[start:end]]) if pieces else None


def _bits(data_type: int) -> int:
    try:
        return onnx_ir.DataType(data_type).bitwidth
    except (ValueError, TypeError):  # it is unknown, or strings
        return 0


def outline(data: memoryview) -> Outline:
    """A damaged file comes back as it is, for the parser to refuse."""
    scanner = _Scanner(data)
    try:
        model = scanner.message("model", 0, len(data))
    except (DecodeError, IndexError, KeyError, RecursionError):
        model = None
    return Outline(bytes(data) if model is None else model, scanner.small)
