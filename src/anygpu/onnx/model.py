"""Loads an ONNX model, and names what is wrong with one that cannot be loaded."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx_ir.passes.common import InlinePass

from anygpu.errors import InputError, ModelError
from anygpu.ir.dtypes import Array
from anygpu.onnx import description, hub

Source = str | os.PathLike[str] | bytes | onnx.ModelProto

_LFS_POINTER = b"version https://git-lfs"


def weight_array(value: onnx_ir.Value) -> Array:
    assert value.const_value is not None
    try:
        return np.asarray(value.const_value.numpy())
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"the weights {value.name!r} are damaged or missing: {error}") from None


def _parse(data: bytes, label: str) -> onnx.ModelProto:
    if not data:
        raise ModelError(f"{label} is empty")
    if data.startswith(_LFS_POINTER):
        raise ModelError(f"{label} is a Git LFS pointer, not a model; fetch it with `git lfs pull`")
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(data)
        return proto
    except DecodeError:
        raise ModelError(f"{label} is not an ONNX model, or is truncated or damaged") from None


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise ModelError(f"the model {path} does not exist") from None
    except OSError as error:
        raise ModelError(f"cannot read the model {path}: {error.strerror}") from None


def _to_ir(proto: onnx.ModelProto) -> onnx_ir.Model:
    """onnx-ir has no map types, so values that have one are given none, and a note of it."""
    maps = {x.name: description.type_text(x.type) for x in description.maps_in(proto.graph)}
    if not maps:
        return onnx_ir.from_proto(proto)
    proto = copy.deepcopy(proto)
    for declared in list(description.maps_in(proto.graph)):
        declared.ClearField("type")
    model = onnx_ir.from_proto(proto)
    for value in (*model.graph.inputs, *(x for node in model.graph for x in node.outputs)):
        if value.name in maps:
            value.meta["type"] = maps[value.name]
    return model


def _align_opsets(model: onnx_ir.Model) -> None:
    """A function may import another opset than its model, if its operators are the same in both."""
    for function in model.functions.values():
        for domain, own in function.opset_imports.items():
            version = model.opset_imports.get(domain, own)
            used = {node.op_type for node in function.all_nodes() if node.domain == domain}
            if version != own and all(
                _since(x, own, domain) == _since(x, version, domain) for x in used
            ):
                function.opset_imports[domain] = version


def _since(operator: str, opset: int, domain: str) -> int | None:
    known = onnx.defs.has(operator, opset, domain)
    return onnx.defs.get_schema(operator, opset, domain).since_version if known else None


class Model:
    """A model with its functions inlined, its nodes named and sorted, and its weights found."""

    def __init__(
        self, source: Source, sizes: Mapping[str, int] | None = None, batch: int | None = None
    ) -> None:
        self.path = Path(source) if isinstance(source, str | os.PathLike) else None
        self.label = f"the model {self.path}" if self.path else "the model"
        self._remote = hub.Address.parse(source) if isinstance(source, str) else None
        if self._remote is not None:
            self.path, self.label = self._remote.download(), f"the model {source!s}"
        if self.path is not None:
            self.proto = _parse(_read(self.path), self.label)
        elif isinstance(source, bytes | bytearray | memoryview):
            self.proto = _parse(bytes(source), self.label)
        elif isinstance(source, onnx.ModelProto):
            self.proto = source
        else:
            kind = type(source).__name__
            raise InputError(f"a model is a path, bytes or an onnx.ModelProto, but got {kind}")
        if not self.proto.graph.output or not self.proto.opset_import:
            raise ModelError(
                f"{self.label} has no outputs or no opset, so it is truncated or not ONNX"
            )

        fixed: dict[str, int] = {}
        if sizes is not None or batch is not None:
            self.proto = copy.deepcopy(self.proto) if self.proto is source else self.proto
            fixed = description.fix_sizes(self.proto.graph, sizes or {}, batch)
        self.edited = bool(sizes) or batch is not None

        try:
            self.ir = _to_ir(self.proto)
            if self.ir.functions:
                _align_opsets(self.ir)
                InlinePass()(self.ir)
            self._put_in_order()
        except (ValueError, RuntimeError, TypeError, KeyError) as error:
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            raise ModelError(f"{self.label} is not valid: {cause}") from None
        self._find_weights()

        graph = self.ir.graph
        self.opsets = {"" if k == "ai.onnx" else k: v for k, v in graph.opset_imports.items()}
        self.metadata = dict(self.ir.metadata_props)
        self.info = description.model_info(self.proto, self.opsets)
        declared = (*self.proto.graph.output, *self.proto.graph.input)
        self.infos = {
            value: description.declared_info(value, each, fixed)
            for value, each in zip((*graph.outputs, *graph.inputs), declared, strict=True)
        }
        self.inputs = tuple(self.infos[x] for x in graph.inputs if x.const_value is None)
        self.outputs = tuple(self.infos[x] for x in graph.outputs)

    def _put_in_order(self) -> None:
        graphs = list(self.ir.graphs())
        seen: set[onnx_ir.Value | None] = {None}
        seen.update(x for graph in graphs for x in (*graph.inputs, *graph.initializers.values()))
        ordered = True
        for number, node in enumerate(self.ir.graph.all_nodes()):
            if not node.name:
                node.name = f"{node.op_type}_{number}"
            for x in node.inputs:
                if x is not None and x not in seen and x.producer() is None:
                    raise ValueError(f"node {node.name!r} reads {x.name!r}, which nothing computes")
                ordered = ordered and x in seen
            seen.update(node.outputs)
        for output in (x for graph in graphs for x in graph.outputs):
            if output not in seen:
                raise ValueError(f"nothing computes the output {output.name!r}")
        if not ordered:
            self.ir.graph.sort()

    def _find_weights(self) -> None:
        tensors = [x.const_value for graph in self.ir.graphs() for x in graph.initializers.values()]
        attributes = (a for node in self.ir.graph.all_nodes() for a in node.attributes.values())
        tensors += [a.value for a in attributes if a.type is onnx_ir.AttributeType.TENSOR]
        for tensor in tensors:
            if not isinstance(tensor, onnx_ir.ExternalTensor):
                continue
            place = f"{self.label} keeps weights in {str(tensor.location)!r}"
            if self.path is None:
                raise ModelError(f"{place}, so it must be loaded by its path")
            # Not resolved, since the caches of model hubs link each file to another folder.
            folder = os.path.abspath(self.path.parent)
            file = Path(os.path.abspath(os.path.join(folder, tensor.location)))
            if not file.is_relative_to(folder):
                raise ModelError(f"{place}, which is outside its folder")
            if self._remote is not None and not file.is_file():
                self._remote.download_beside(self.path, file)
            if not file.is_file():
                raise ModelError(f"{place}, which does not exist")
            if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
                raise ModelError(f"{place}, which is truncated")
            tensor.base_dir = folder
