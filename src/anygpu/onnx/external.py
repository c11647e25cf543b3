"""Weights that a model keeps in files beside it."""

import mmap
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
import onnx_ir

from anygpu import files
from anygpu.errors import ModelError
from anygpu.ir.dtypes import Array
from anygpu.onnx import hub
from anygpu.onnx.reading import LFS_POINTER


def _tensors_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in (x for node in nodes for x in node.attribute):
        yield from (attribute.t, *attribute.tensors)
        for graph in (attribute.g, *attribute.graphs):
            yield from (*graph.initializer, *_tensors_in(graph.node))


def without_links(proto: onnx.ModelProto, folder: Path) -> Path:
    """Spell out where each link leads, for a reader that follows none. Returns the new folder."""
    nodes = (node for body in (proto.graph, *proto.functions) for node in body.node)
    tensors = (*proto.graph.initializer, *_tensors_in(nodes))
    entries = [x for tensor in tensors for x in tensor.external_data if x.key == "location"]
    targets = [files.resolved(folder / entry.value) for entry in entries]
    common = Path(os.path.commonpath([target.parent for target in targets] or [folder]))
    for entry, target in zip(entries, targets, strict=True):
        entry.value = target.relative_to(common).as_posix()
    return common


class ExternalWeights:
    """Maps each file once.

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
            with self._find(location).open("rb") as file:
                head = file.read(len(LFS_POINTER))
                data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if head else b""
        except (OSError, ValueError) as error:
            raise self._fault(location, f"which cannot be read: {files.reason(error)}") from None
        if head == LFS_POINTER:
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
