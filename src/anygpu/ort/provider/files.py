"""Where a group's weights are kept: as in a `Session`, large files are mapped and not copied."""

import functools
import os
from pathlib import Path

import numpy as np
import onnx

from anygpu.errors import ModelError
from anygpu.ir.dtypes import Array
from anygpu.onnx import wire
from anygpu.onnx.files import LARGEST_SMALL, MOST_COPIED_MODEL, MOST_COPIED_WEIGHTS, MappedFile
from anygpu.ort.capi.api import api, path_at

_COPIES, _ALIGNMENT = "copies", 64
_COMPARED_AT_ONCE = 1 << 22


def model_path(graph: int) -> Path | None:
    """None for a model that came from memory."""
    path = path_at(api.get(api.Graph_GetModelPath, graph))
    return Path(path) if path else None


def _are_equal(a: Array, b: Array) -> bool:
    pieces = (slice(at, at + _COMPARED_AT_ONCE) for at in range(0, a.size, _COMPARED_AT_ONCE))
    return a.size == b.size and all(np.array_equal(a[x], b[x]) for x in pieces)


class WeightFiles:
    """Fills in tensors, whose other fields are set, with references to `contents`."""

    def __init__(self, model: Path | None) -> None:
        self._model, self._copies = model, bytearray()
        self.contents: dict[str, bytearray | MappedFile] = {_COPIES: self._copies}
        self._mapped: dict[Path, tuple[str, Array]] = {}

    def _map(self, path: Path) -> tuple[str, Array]:
        if path not in self._mapped:
            location = f"{path.name} ({len(self._mapped) + 1})"
            with path.open("rb") as file:
                self.contents[location] = mapping = MappedFile(file, path)
            self._mapped[path] = location, np.frombuffer(mapping.data, np.uint8)
        return self._mapped[path]

    @functools.cached_property
    def _offsets(self) -> dict[str, int]:
        """Of the weights that lie in the model's own file, if that is a large one."""
        path = self._model
        if not path or path.suffix == ".ort" or not os.path.isfile(path):
            return {}
        if path.stat().st_size <= MOST_COPIED_MODEL:
            return {}
        graph = onnx.ModelProto.FromString(wire.outline(self._map(path)[1].data).model).graph
        entries = ((x.name, entry) for x in graph.initializer for entry in x.external_data)
        return {name: int(entry.value) for name, entry in entries if entry.key == "offset"}

    def from_memory(self, proto: onnx.TensorProto, data: Array) -> None:
        """ONNX Runtime may have changed a weight since it read it, so the file's must be equal."""
        if data.size <= LARGEST_SMALL:
            proto.raw_data = data.tobytes()
            return
        if self._model and (offset := self._offsets.get(proto.name)) is not None:
            location, whole = self._map(self._model)
            if _are_equal(whole[offset : offset + data.size], data):
                wire.refer(proto, location, offset, data.size)
                return
        self._copies += bytes(-len(self._copies) % _ALIGNMENT)
        wire.refer(proto, _COPIES, len(self._copies), data.size)
        self._copies += data.data

    def from_file(self, proto: onnx.TensorProto, path: Path, offset: int, size: int) -> None:
        if size > LARGEST_SMALL and path.stat().st_size > MOST_COPIED_WEIGHTS:
            wire.refer(proto, self._map(path)[0], offset, size)
        else:
            self.from_memory(proto, read(proto.name, path, offset, size))


def read(name: str, path: Path, offset: int, size: int) -> Array:
    if path.stat().st_size < offset + size:
        raise ModelError(f"{path} is too short for the weight {name!r}")
    return np.fromfile(path, np.uint8, size, offset=offset)
