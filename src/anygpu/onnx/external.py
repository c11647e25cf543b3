"""Weights that a model keeps in files beside it."""

import contextlib
import mmap
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import IO

import numpy as np
import onnx
import onnx_ir

from anygpu import files
from anygpu.errors import ModelError
from anygpu.ir.dtypes import Array
from anygpu.onnx import hub
from anygpu.onnx.reading import LFS_POINTER

_MOST_COPIED_BYTES = 64 << 20  # of one model's files
_SAMPLES, _SAMPLE_BYTES = 64, 16


def _tensors_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in (x for node in nodes for x in node.attribute):
        yield from (attribute.t, *attribute.tensors)
        for graph in (attribute.g, *attribute.graphs):
            yield from (*graph.initializer, *_tensors_in(graph.node))


def inline_nested(proto: onnx.ModelProto, contents: Mapping[str, Array]) -> None:
    """Move the weights of attributes, subgraphs and functions from their files into the model."""
    nodes = (node for body in (proto.graph, *proto.functions) for node in body.node)
    for tensor in _tensors_in(nodes):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            place = onnx_ir.serde.deserialize_tensor(tensor)
            assert isinstance(place, onnx_ir.ExternalTensor)
            # A function that nothing calls has not had its files read.
            if (data := contents.get(os.fsdecode(place.location))) is not None:
                tensor.raw_data = data[place.offset or 0 :][: place.nbytes].tobytes()
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")


class _MappedFile:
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


class ExternalWeights:
    """Copies small files, and maps each other one once. Read its arrays only within `with`.

    onnx-ir would keep a descriptor open for each tensor, and refuses the links in a hub's cache.
    """

    def __init__(
        self,
        model: Path | None,
        label: str,
        remote: hub.Address | None,
        brought: Mapping[str, bytes],
    ) -> None:
        self._model, self._label, self._remote = model, label, remote
        self.contents: dict[str, Array] = {  # by location
            location: np.frombuffer(data, np.uint8) for location, data in brought.items()
        }
        self.files: set[Path] = set()
        self._mappings: dict[str, _MappedFile] = {}
        self._room = _MOST_COPIED_BYTES

    def __enter__(self) -> None:
        self._check()

    def __exit__(self, *_: object) -> None:
        self._check()

    def evict(self) -> None:
        """Take the mapped pages out of this process's memory, until they are next read."""
        if sys.platform != "win32":
            for mapping in self._mappings.values():
                mapping.data.madvise(mmap.MADV_DONTNEED)

    def _check(self) -> None:
        for location, mapping in self._mappings.items():
            if mapping.has_changed():
                raise self._fault(location, "which has changed since it was loaded; load it again")

    def attach(self, model: onnx_ir.Model) -> None:
        """Replace each reference to a file by the bytes that it stands for."""
        for graph in model.graphs():
            for weight in graph.initializers.values():
                if isinstance(weight.const_value, onnx_ir.ExternalTensor):
                    weight.const_value = self._mapped(weight.const_value)
            for node in graph:
                for name, x in list(node.attributes.items()):
                    if x.type is onnx_ir.AttributeType.TENSOR:
                        node.attributes[name] = onnx_ir.AttrTensor(name, self._mapped(x.value))
                    elif x.type is onnx_ir.AttributeType.TENSORS:
                        tensors = [self._mapped(tensor) for tensor in x.value]
                        node.attributes[name] = onnx_ir.AttrTensors(name, tensors)

    def _fault(self, location: str, fault: str) -> ModelError:
        return ModelError(f"{self._label} keeps weights in {location!r}, {fault}")

    def _mapped(self, tensor: onnx_ir.TensorProtocol) -> onnx_ir.TensorProtocol:
        if not isinstance(tensor, onnx_ir.ExternalTensor):
            return tensor
        location, start, size = os.fsdecode(tensor.location), tensor.offset or 0, tensor.nbytes
        if location not in self.contents:
            self.contents[location] = self._read(location)
        contents, shape = self.contents[location], tensor.shape
        if tensor.length and tensor.length != size:
            needs = f"{tensor.dtype}{shape} needs {size:,}"
            raise self._fault(
                location, f"where {tensor.name!r} has {tensor.length:,} bytes; {needs}"
            )
        if len(contents) < start + size:
            needs = f"it has {len(contents):,} bytes, and {tensor.name!r} ends at {start + size:,}"
            raise self._fault(location, f"which is truncated: {needs}")
        data = contents[start : start + size]
        if tensor.dtype.bitwidth < 8:
            return onnx_ir.PackedTensor(data, tensor.dtype, shape=shape, name=tensor.name)
        array = data.view(tensor.dtype.numpy()).reshape(shape.numpy())
        return onnx_ir.Tensor(array, tensor.dtype, name=tensor.name)

    def _read(self, location: str) -> Array:
        try:
            with (path := self._find(location)).open("rb") as file:
                data: bytes | mmap.mmap
                if os.fstat(file.fileno()).st_size <= self._room:
                    data = file.read()
                    self._room = max(self._room - len(data), 0)
                else:
                    self._mappings[location] = _MappedFile(file, path)
                    data = self._mappings[location].data
        except (OSError, ValueError) as error:
            raise self._fault(location, f"which cannot be read: {files.reason(error)}") from None
        if data[: len(LFS_POINTER)] == LFS_POINTER:
            raise self._fault(location, "which is a Git LFS pointer; fetch it with `git lfs pull`")
        return np.frombuffer(data, np.uint8)

    def _find(self, location: str) -> Path:
        if self._model is None:
            raise self._fault(location, "so it must be loaded by its path")
        folder = self._model.parent.absolute()
        # Decided by the text alone, since even looking at a network share would contact its host.
        spelt = PureWindowsPath(os.path.normpath(location))
        if spelt.anchor or ".." in spelt.parts:
            raise self._fault(location, "which is outside its folder")
        file = folder / os.path.normpath(location)
        if self._remote is not None and not file.is_file():
            self._remote.download_beside(self._model, file)
        # A hub's cache links the model and its weights alike to files in one other folder.
        homes = files.resolved(folder), files.resolved(self._model).parent
        if not any(map(files.resolved(folder / location).is_relative_to, homes)):
            raise self._fault(location, "which is a link to a place outside its folder")
        if not (folder / location).is_file():
            raise self._fault(
                location, f"which {'is no file' if file.exists() else 'does not exist'}"
            )
        self.files.add(file)
        return folder / location
