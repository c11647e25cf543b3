"""Parses a model's file, or says what else the file is."""

import contextlib
import copy
import re
from typing import TYPE_CHECKING

from anygpu import limits
from anygpu.errors import ModelError

if TYPE_CHECKING:
    import onnx

LFS_POINTER = b"version https://git-lfs"

_HEAD = 512  # bytes
_EXPORT = "export the model to ONNX"
# What people take for a model, by how it starts.
_IMPOSTORS = {
    re.escape(LFS_POINTER): "a Git LFS pointer; fetch the model with `git lfs pull`",
    rb"/annex/objects/": "a git-annex pointer; fetch the model with `git annex get`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|!--)": "a web page; download the raw file",
    rb"PK\x03\x04": f"a zip archive; unpack it or, if it is a checkpoint, {_EXPORT}",
    rb"\x1f\x8b\x08": "compressed with gzip; unpack it",
    rb".{257}ustar": "a tar archive; unpack it",
    rb"\x80[\x02-\x05]": f"a Python pickle, such as a checkpoint; {_EXPORT}",
    rb'.{4}\0{4}\{\s*"': f"a safetensors file, which has only weights; {_EXPORT}",
    rb".{4}ORTM": "in ONNX Runtime's own format; use the .onnx file that it was made from",
    rb".{4}TFL3": f"a TensorFlow Lite model; {_EXPORT}",
    rb"GGUF": f"a GGUF file; {_EXPORT}",
    rb"\x89HDF": f"an HDF5 file, such as Keras writes; {_EXPORT}",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x89PNG|\xff\xd8\xff": "a picture",
    rb"\0{16}": "blank, as a download that never finished leaves it",
    rb"[\t\n\r -~]+\Z": "text",
}
_FIRST_BYTE = b"\x08"  # the tag of the format's version


def _refusal(head: bytes, label: str, otherwise: str) -> ModelError:
    for start, kind in _IMPOSTORS.items():
        if re.match(start, head, re.DOTALL):
            return ModelError(f"{label} is not an ONNX model: it is {kind}")
    return ModelError(f"{label} {otherwise}")


def check_size(data: memoryview, label: str) -> None:
    if (size := len(data)) > limits.MOST_FILE_BYTES:
        fault = f"has {size:,} bytes, but an ONNX file has less than 2 GiB"
        raise _refusal(bytes(data[:_HEAD]), label, fault)


def parse(data: bytes, label: str) -> "onnx.ModelProto":
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    if not data:
        raise ModelError(f"{label} is empty")
    proto, head = onnx.ModelProto(), data[:_HEAD]
    try:
        proto.ParseFromString(data)
    except DecodeError as error:
        if re.search("depth|recursion", str(error), re.IGNORECASE):
            fault = f"has subgraphs or types that are nested more than {limits.MOST_NESTING} deep"
        elif head.startswith(_FIRST_BYTE):
            fault = "is truncated or damaged"
        else:
            fault = "is not an ONNX model, or is damaged"
        raise _refusal(head, label, fault) from None
    _check_complete(proto, label, head)
    return proto


def copy_or_bytes(proto: "onnx.ModelProto", label: str) -> tuple["onnx.ModelProto | None", bytes]:
    """Its bytes or, if no file could hold it, a copy."""
    from google.protobuf.message import EncodeError

    _check_complete(proto, label)
    with contextlib.suppress(EncodeError, ValueError):
        if len(data := proto.SerializeToString()) <= limits.MOST_FILE_BYTES:
            return None, data
    return copy.deepcopy(proto), b""


def _check_complete(proto: "onnx.ModelProto", label: str, head: bytes = b"") -> None:
    """Much that is no model parses as an empty one, and so does a file that ends between fields."""
    if not proto.graph.output or not proto.opset_import:
        raise _refusal(head, label, "has no outputs or no opset, so it is truncated or not ONNX")
