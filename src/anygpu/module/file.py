"""Modules in the disk cache, as MessagePack. Reading one checks its types and runs none of it."""

import functools
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
import numpy as np

from anygpu.backends import cache
from anygpu.backends.base import Shader
from anygpu.module.plan import Shaders
from anygpu.version import __version__

FOLDER = "modules"

_READERS = ("onnx", "onnx_ir")  # they decide which nodes a model has

T = TypeVar("T")


class _File(msgspec.Struct):
    sources: dict[bytes, str]  # of its shaders, by digest
    contents: bytes


def _snapshot(part: Any) -> Any:
    """Other threads extend a module, and msgspec crashes if what it is writing changes."""
    if isinstance(part, dict):
        return {key: _snapshot(x) for key, x in part.copy().items()}
    if isinstance(part, list):
        return [*map(_snapshot, part.copy())]
    if isinstance(part, msgspec.Struct) and not part.__struct_config__.frozen:
        return type(part)(*map(_snapshot, msgspec.structs.astuple(part)))
    return part


def encode(thing: msgspec.Struct) -> bytes:
    digests: dict[str, bytes] = {}

    def plain(part: Any) -> Any:
        if isinstance(part, np.dtype):
            return part.str if part.kind in "SU" else part.name
        if isinstance(part, np.integer):
            return int(part)
        for shader in part.items:
            if shader.source not in digests:
                digests[shader.source] = hashlib.sha256(shader.source.encode()).digest()[:16]
        return [(digests[x.source], x.constants, x.subgroup, x.custom) for x in part.items]

    contents = msgspec.msgpack.encode(_snapshot(thing), enc_hook=plain)
    return msgspec.msgpack.encode(_File({x: source for source, x in digests.items()}, contents))


def decode(data: bytes, kind: type[T]) -> T:
    file = msgspec.msgpack.decode(data, type=_File)

    def restored(wanted: type, plain: Any) -> Any:
        if wanted is not Shaders:
            return np.dtype(plain)
        return Shaders(tuple(Shader(file.sources[x], tuple(y), *rest) for x, y, *rest in plain))

    return msgspec.msgpack.decode(file.contents, type=kind, dec_hook=restored)


def _stamps(folder: str) -> Iterator[tuple[str, int, int]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith((".py", ".slang")):
                yield entry.name, entry.stat().st_size, entry.stat().st_mtime_ns
            elif entry.name != "__pycache__" and entry.is_dir():
                yield from _stamps(entry.path)


@functools.cache
def _version() -> str:
    """Changes with the code, also in a checkout, or in an application that has been frozen anew."""
    specs = map(importlib.util.find_spec, _READERS)
    paths = [sys.executable, *(spec.origin for spec in specs if spec and spec.origin)]
    others = [os.stat(path).st_mtime_ns for path in paths if path and os.path.exists(path)]
    package = os.path.dirname(os.path.dirname(__file__))
    own = _stamps(package) if os.path.isdir(package) else ()
    return cache.key_of(__version__, others, sorted(own))


def key_of(*parts: object) -> str:
    """The parts must include all that the entry depends on, apart from anygpu itself."""
    return cache.key_of(_version(), *parts)


def load(key: str, kind: type[T]) -> T | None:
    if (data := cache.load(FOLDER, key)) is None:
        return None
    try:
        return decode(data, kind)
    except (msgspec.DecodeError, KeyError, RecursionError):
        return None


def store(key: str, thing: msgspec.Struct) -> None:
    try:
        data = encode(thing)
    except (OverflowError, RecursionError, UnicodeEncodeError):  # the format cannot hold it
        return
    cache.store(FOLDER, key, data)
