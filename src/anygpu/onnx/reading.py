"""Parses a model's file, or says what else the file is."""

import re
import stat
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from anygpu import files, limits
from anygpu.errors import ModelError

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


def _check_size(size: int, head: bytes, label: str) -> None:
    if size > limits.MOST_FILE_BYTES:
        raise _refusal(head, label, f"has {size:,} bytes, but an ONNX file has less than 2 GiB")


def read(path: Path, label: str) -> bytes:
    try:
        status = path.stat()
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISFIFO(status.st_mode)):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a device or a socket"
            raise ModelError(f"{label} is {kind}, not a file")
        with path.open("rb") as file:
            if status.st_size > limits.MOST_FILE_BYTES:
                _check_size(status.st_size, file.read(_HEAD), label)
            return file.read()
    except FileNotFoundError:
        raise ModelError(f"{label} does not exist") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {label}: {files.reason(error)}") from None


def parse(data: bytes, label: str) -> onnx.ModelProto:
    if not data:
        raise ModelError(f"{label} is empty")
    proto, head = onnx.ModelProto(), data[:_HEAD]
    _check_size(len(data), head, label)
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
    check_complete(proto, label, head)
    return proto


def check_complete(proto: onnx.ModelProto, label: str, head: bytes = b"") -> None:
    """Much that is no model parses as an empty one, and so does a file that ends between fields."""
    if not proto.graph.output or not proto.opset_import:
        raise _refusal(head, label, "has no outputs or no opset, so it is truncated or not ONNX")
