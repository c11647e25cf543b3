"""Loads an ONNX model, and names what is wrong with one that cannot be loaded."""

import copy
import functools
from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir
from onnx_ir.passes.common import InlinePass

from anygpu.errors import ModelError
from anygpu.ir.dtypes import Array
from anygpu.module.function import Extent
from anygpu.module.interface import Interface
from anygpu.onnx import description, external, reading, validity, wire
from anygpu.onnx.files import MODEL, ModelFiles, Source
from anygpu.onnx.support import is_implemented
from anygpu.onnx.tasks import Task, describe, tasks_of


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
    """A model that has been checked and flattened, with its weights left in its files."""

    def __init__(
        self,
        source: "Source | ModelFiles",
        sizes: Mapping[str, int] | None = None,
        batch: int | None = None,
    ) -> None:
        self.files = files = source if isinstance(source, ModelFiles) else ModelFiles(source)
        self.path, self.label, self._fixed = files.path, files.label, (sizes, batch)
        with files:
            self._outline = proto = self._parse()
            validity.check(proto, self.label)
            fixed = self._fix_sizes(proto)
            try:
                self.ir = flattened(proto)
            except MemoryError:
                raise
            except Exception as error:  # onnx-ir reports damage with errors of many types
                cause: BaseException = error
                while cause.__cause__ is not None:
                    cause = cause.__cause__
                raise ModelError(f"{self.label} is not valid: {cause}") from None
            external.attach(self.ir, files)

        graph = self.ir.graph
        self.opsets = {"" if k == "ai.onnx" else k: v for k, v in graph.opset_imports.items()}
        declared = (*proto.graph.output, *proto.graph.input)
        self.infos = {
            value: description.declared_info(value, each, fixed)
            for value, each in zip((*graph.outputs, *graph.inputs), declared, strict=True)
        }
        self.inputs = tuple(self.infos[x] for x in graph.inputs if x.const_value is None)
        self.outputs = tuple(self.infos[x] for x in graph.outputs)

    def _parse(self) -> onnx.ModelProto:
        if self.files.proto is not None:
            return self.files.proto
        reading.check_size(data := self.files.contents[MODEL].data, self.label)
        outline = wire.outline(data)
        self.files.small |= {x: Extent(MODEL, at, len(x)) for x, at in outline.small.items()}
        return reading.parse(outline.model, self.label)

    def _fix_sizes(self, proto: onnx.ModelProto) -> dict[str, int]:
        sizes, batch = self._fixed
        if sizes is None and batch is None:
            return {}
        return description.fix_sizes(proto.graph, sizes or {}, batch)

    def proto(self) -> onnx.ModelProto:
        """With all the tensors that its own file has. It must not be changed."""
        if self.files.proto is not None:
            return self.files.proto
        with self.files:
            self._fix_sizes(
                proto := reading.parse(self.files.contents[MODEL].tobytes(), self.label)
            )
        return proto

    @functools.cached_property
    def tasks(self) -> list[Task]:
        return tasks_of(self.ir.graph)

    @functools.cached_property
    def numbers(self) -> dict[onnx_ir.Value, int]:
        """Of all its values, whose names need not differ between subgraphs."""
        values = (
            value
            for graph in self.ir.graphs()
            for group in (graph.inputs, graph.initializers.values(), *(x.outputs for x in graph))
            for value in group
        )
        return {value: number for number, value in enumerate(values)}

    def interface(self) -> Interface:
        nodes = (task.node for task in reversed(self.tasks) if task.node is not None)
        unknown = {(x.domain, x.op_type): describe(x) for x in nodes if not is_implemented(x)}
        order = ((x.domain, x.op_type) for x, _, _ in self.tasks if x is not None)
        return Interface(
            info=description.model_info(self._outline, self.opsets),
            metadata=description.metadata_of(self._outline),
            inputs={f"{x.name}": self.infos[x] for x in self.ir.graph.inputs},
            required=tuple(info.name for info in self.inputs),
            outputs=self.outputs,
            files={location: data.size for location, data in self.files.weights.items()},
            unimplemented={name: unknown[name] for name in order if name in unknown},
        )
