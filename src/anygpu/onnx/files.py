"""The bytes of a model and of its files of weights, as they were when it was loaded."""

import contextlib
import functools
import hashlib
import mmap
import os
import stat
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from anygpu import files, threads
from anygpu.backends import cache
from anygpu.errors import InputError, ModelError
from anygpu.ir.dtypes import Array
from anygpu.module.function import Extent
from anygpu.onnx import hub, reading

if TYPE_CHECKING:
    import onnx

MODEL = "\0model"  # the location of the model's own file, which no other can have
LARGEST_SMALL = 512  # bytes of a tensor that the graph may copy, and that is found by its contents

# Larger files are mapped.
MOST_COPIED_MODEL, MOST_COPIED_WEIGHTS = 512 << 20, 64 << 20
_SAMPLES, _SAMPLE_BYTES = 64, 16
_HASHED_AT_ONCE, _HASHING_THREADS = 8 << 20, 16
_TICK_NS, _COARSE_TICK_NS = 50_000_000, 2_000_000_000  # of a file system's clock


class Packed(NamedTuple):
    """A model's file, with the files of weights that it names."""

    model: bytes
    weights: "Mapping[str, bytes | bytearray | MappedFile]"


Source: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


def _digest(data: Array) -> bytes:
    pieces = [data[at : at + _HASHED_AT_ONCE] for at in range(0, data.size, _HASHED_AT_ONCE)]
    if len(pieces) < 2:
        return hashlib.sha256(data.data).digest()
    with threads.in_parallel(_digest, pieces, _HASHING_THREADS) as digests:
        return hashlib.sha256(b"".join(digests)).digest()


def is_beside(model: Path, file: Path) -> bool:
    """A hub's cache links the model and its weights alike to files in one other folder."""
    homes = files.resolved(model.parent), files.resolved(model).parent
    return any(map(files.resolved(file).is_relative_to, homes))


class MappedFile:
    """A mapping shows what is later written to its file, and faults beyond the file's new end."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._path, self._status = files.resolved(path), os.fstat(file.fileno())
        self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._sample = self._sampled()

    def _sampled(self) -> list[bytes]:
        """For changes that leave no new time, as `cp -p` may, or that come after a renaming."""
        starts = range(0, len(self.data), len(self.data) // _SAMPLES + 1)
        return [self.data[start : start + _SAMPLE_BYTES] for start in starts]

    def has_changed(self) -> bool:
        """A file that was deleted, or that another has replaced, lives on under its mapping."""
        with contextlib.suppress(OSError):
            now = self._path.stat()
            if os.path.samestat(now, self._status) and now.st_mtime_ns != self._status.st_mtime_ns:
                return True
        return self.data.size() != len(self.data) or self._sampled() != self._sample

    def digest(self) -> bytes:
        """The cache keeps it by the file's times, unless a write could yet leave those alone."""
        x = self._status
        identity = x.st_dev, x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns
        key = cache.key_of(str(self._path), identity, self._sample)
        if (digest := cache.load("digests", key)) is None:
            newest = max(x.st_mtime_ns, x.st_ctime_ns)
            tick = _TICK_NS if newest % 10_000_000 else _COARSE_TICK_NS
            is_settled = time.time_ns() > newest + tick
            digest = _digest(np.frombuffer(self.data, np.uint8))
            if is_settled and not self.has_changed():
                cache.store("digests", key, digest)
        return digest


class ModelFiles:
    """Copies small files, and maps each other one once. Read its arrays only within `with`.

    onnx-ir would keep a descriptor open for each tensor, and refuses the links in a hub's cache.
    """

    def __init__(self, source: "Source | Packed") -> None:
        source, brought = source if isinstance(source, Packed) else (source, {})
        self.contents: dict[str, Array] = {  # by location
            location: np.frombuffer(x.data if isinstance(x, MappedFile) else x, np.uint8)
            for location, x in brought.items()
        }
        self.small: dict[bytes, Extent] = {}
        self.paths: dict[str, Path] = {}
        self.proto: onnx.ModelProto | None = None  # a copy of one that is too large for a file
        self._mappings = {k: x for k, x in brought.items() if isinstance(x, MappedFile)}
        self._digests: dict[Extent, bytes] = {}
        self._room = MOST_COPIED_WEIGHTS

        self.path = Path(source) if isinstance(source, str | os.PathLike) else None
        self.label = f"the model {self.path}" if self.path else "the model"
        self._remote = hub.Address.parse(source) if isinstance(source, str) else None
        if self._remote is not None:
            self.path, self.label = self._remote.download(), f"the model {source!s}"
        if self.path is not None:
            self.contents[MODEL] = self._read_model(self.path)
            self.path = self.paths[MODEL] = self.path.absolute()
        elif isinstance(source, bytes | bytearray | memoryview):
            self.contents[MODEL] = np.frombuffer(bytes(source), np.uint8)
        elif "onnx" in sys.modules and isinstance(source, sys.modules["onnx"].ModelProto):
            self.proto, data = reading.copy_or_bytes(source, self.label)
            self.contents[MODEL] = np.frombuffer(data, np.uint8)
        else:
            kind = type(source).__name__
            raise InputError(f"a model is a path, bytes or an onnx.ModelProto, but got {kind}")

    def __enter__(self) -> None:
        self._check()

    def __exit__(self, *_: object) -> None:
        self._check()

    def _check(self) -> None:
        for location, mapping in self._mappings.items():
            if mapping.has_changed():
                raise self.fault(location, "which has changed since it was loaded; load it again")

    def evict(self) -> None:
        """Take the mapped pages out of this process's memory, until they are next read."""
        if sys.platform != "win32":
            for mapping in self._mappings.values():
                mapping.data.madvise(mmap.MADV_DONTNEED)

    @property
    def weights(self) -> dict[str, Array]:
        """The contents of the files beside the model."""
        return {location: x for location, x in self.contents.items() if location != MODEL}

    def packed(self) -> Packed:
        with self:
            model = (
                self.contents[MODEL].tobytes()
                if self.proto is None
                else self.proto.SerializeToString()
            )
            return Packed(model, {location: x.tobytes() for location, x in self.weights.items()})

    def read(self, extent: Extent) -> Array:
        return self.contents[extent.file][extent.offset : extent.offset + extent.size]

    def locate(self, array: Array) -> Extent | None:
        if array.nbytes <= LARGEST_SMALL:
            return self.small.get(array.tobytes())
        for location, data in self.contents.items() if array.flags.c_contiguous else ():
            offset = array.ctypes.data - data.ctypes.data
            if 0 <= offset <= data.size - array.nbytes:
                return Extent(location, offset, array.nbytes)
        return None

    def digest(self, extent: Extent) -> bytes:
        if extent not in self._digests:
            self._digests[extent] = hashlib.sha256(self.read(extent).data).digest()
        return self._digests[extent]

    def _digest_of(self, location: str) -> bytes:
        mapping = self._mappings.get(location)
        return mapping.digest() if mapping else _digest(self.contents[location])

    @functools.cached_property
    def model_digest(self) -> bytes:
        with self:
            return self._digest_of(MODEL)

    @functools.cached_property
    def weights_digests(self) -> list[tuple[str, bytes]]:
        """Once all the files have been opened."""
        with self:
            return [(location, self._digest_of(location)) for location in sorted(self.weights)]

    def fault(self, location: str, fault: str) -> ModelError:
        where = "its own file" if location == MODEL else repr(location)
        return ModelError(f"{self.label} keeps weights in {where}, {fault}")

    def _contents(self, file: IO[bytes], path: Path, location: str, room: int) -> Array:
        if os.fstat(file.fileno()).st_size <= room:
            return np.frombuffer(file.read(), np.uint8)
        self._mappings[location] = MappedFile(file, path)
        return np.frombuffer(self._mappings[location].data, np.uint8)

    def _read_model(self, path: Path) -> Array:
        try:
            status = path.stat()
            if not (stat.S_ISREG(status.st_mode) or stat.S_ISFIFO(status.st_mode)):
                kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a device or a socket"
                raise ModelError(f"{self.label} is {kind}, not a file")
            with path.open("rb") as file:
                data = self._contents(file, path, MODEL, MOST_COPIED_MODEL)
        except FileNotFoundError:
            raise ModelError(f"{self.label} does not exist") from None
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {self.label}: {files.reason(error)}") from None
        reading.check_size(data.data, self.label)
        return data

    def open(self, location: str) -> Array:
        """The contents of a file that the model names."""
        if location in self.contents:
            return self.contents[location]
        try:
            with (path := self._find(location)).open("rb") as file:
                data = self._contents(file, path, location, self._room)
        except (OSError, ValueError) as error:
            raise self.fault(location, f"which cannot be read: {files.reason(error)}") from None
        if data[: len(reading.LFS_POINTER)].tobytes() == reading.LFS_POINTER:
            raise self.fault(location, "which is a Git LFS pointer; fetch it with `git lfs pull`")
        self._room -= 0 if location in self._mappings else min(data.size, self._room)
        return self.contents.setdefault(location, data)

    def _find(self, location: str) -> Path:
        if self.path is None:
            raise self.fault(location, "so it must be loaded by its path")
        folder = self.path.parent
        if files.leaves_folder(location):
            raise self.fault(location, "which is outside its folder")
        file = folder / os.path.normpath(location)
        if self._remote is not None and not file.is_file():
            self._remote.download_beside(self.path, file)
        if not is_beside(self.path, folder / location):
            raise self.fault(location, "which is a link to a place outside its folder")
        if not (folder / location).is_file():
            raise self.fault(
                location, f"which {'is no file' if file.exists() else 'does not exist'}"
            )
        self.paths[location] = file
        return folder / location
