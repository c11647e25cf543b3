"""Loads an ONNX model, and names what is wrong with one that cannot be loaded."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir
from onnx_ir.passes.common import InlinePass

from anygpu.errors import InputError, ModelError
from anygpu.ir.dtypes import Array
from anygpu.onnx import description, hub, reading, validity
from anygpu.onnx.external import ExternalWeights

Source = str | os.PathLike[str] | bytes | onnx.ModelProto


class Packed(NamedTuple):
    """A model's file, with the files of weights that it names."""

    model: bytes
    weights: Mapping[str, bytes]


def weight_array(value: onnx_ir.Value) -> Array:
    assert value.const_value is not None
    try:
        return np.asarray(value.const_value.numpy())
    except ValueError as error:
        raise ModelError(f"the weights {value.name!r} are damaged: {error}") from None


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


def flattened(proto: onnx.ModelProto) -> onnx_ir.Model:
    """With its functions inlined, and its nodes named and sorted."""
    model = _to_ir(proto)
    if model.functions:
        _align_opsets(model)
        InlinePass()(model)
    computed: set[onnx_ir.Node | None] = {None}
    ordered = True
    for number, node in enumerate(model.graph.all_nodes()):
        node.name = description.text(node.name or f"{node.op_type}_{number}")
        ordered = ordered and all(x is None or x.producer() in computed for x in node.inputs)
        computed.add(node)
    if not ordered:
        model.graph.sort()
    return model


class Model:
    """A model that has been checked and flattened, with its weights found.

    It copies an `onnx.ModelProto`, unless that is `handed_over`.
    """

    def __init__(
        self,
        source: Source | Packed,
        sizes: Mapping[str, int] | None = None,
        batch: int | None = None,
        handed_over: bool = False,
    ) -> None:
        source, brought = source if isinstance(source, Packed) else (source, {})
        self.path = Path(source) if isinstance(source, str | os.PathLike) else None
        self.label = f"the model {self.path}" if self.path else "the model"
        self._remote = hub.Address.parse(source) if isinstance(source, str) else None
        if self._remote is not None:
            self.path, self.label = self._remote.download(), f"the model {source!s}"
        if self.path is not None:
            self.proto = reading.parse(reading.read(self.path, self.label), self.label)
            self.path = self.path.absolute()
        elif isinstance(source, bytes | bytearray | memoryview):
            self.proto = reading.parse(bytes(source), self.label)
        elif isinstance(source, onnx.ModelProto):
            reading.check_complete(source, self.label)
            self.proto = source if handed_over else copy.deepcopy(source)
        else:
            kind = type(source).__name__
            raise InputError(f"a model is a path, bytes or an onnx.ModelProto, but got {kind}")
        validity.check(self.proto, self.label)

        fixed: dict[str, int] = {}
        self._declared_inputs = [copy.deepcopy(x) for x in self.proto.graph.input]
        if sizes is not None or batch is not None:
            fixed = description.fix_sizes(self.proto.graph, sizes or {}, batch)
        self._is_edited = bool(sizes) or batch is not None

        try:
            self.ir = flattened(self.proto)
        except MemoryError:
            raise
        except Exception as error:  # onnx-ir reports damage with errors of many types
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            raise ModelError(f"{self.label} is not valid: {cause}") from None
        self.weights = ExternalWeights(self.path, self.label, self._remote, brought)
        self.weights.attach(self.ir)
        self.files = [self.path, *sorted(self.weights.files)] if self.path else []

        graph = self.ir.graph
        self.opsets = {"" if k == "ai.onnx" else k: v for k, v in graph.opset_imports.items()}
        self.metadata = description.metadata_of(self.proto)
        self.info = description.model_info(self.proto, self.opsets)
        declared = (*self.proto.graph.output, *self.proto.graph.input)
        self.infos = {
            value: description.declared_info(value, each, fixed)
            for value, each in zip((*graph.outputs, *graph.inputs), declared, strict=True)
        }
        self.inputs = tuple(self.infos[x] for x in graph.inputs if x.const_value is None)
        self.outputs = tuple(self.infos[x] for x in graph.outputs)

    def packed(self) -> Packed:
        """As it was before any size was fixed."""
        proto = self.proto
        if self._is_edited:
            proto = copy.deepcopy(proto)
            del proto.graph.input[:]
            proto.graph.input.extend(self._declared_inputs)
        with self.weights:
            weights = {location: data.tobytes() for location, data in self.weights.contents.items()}
        return Packed(proto.SerializeToString(), weights)
