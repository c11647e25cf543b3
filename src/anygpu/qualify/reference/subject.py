"""The model under test: what kind it is, and copies that show or take its inner values."""

import functools
import hashlib
import itertools
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
from onnx import helper

from anygpu.errors import InputError
from anygpu.onnx.model import Model
from anygpu.qualify.reference.matching import Values
from anygpu.qualify.report.schema import ModelIdentity

OWN = "::own"  # ends the name of what a node computed, where its readers are fed something else

_RANDOM = ("Random", "Bernoulli", "Multinomial")
_INLINE_BYTES = 4096  # ONNX Runtime needs shapes and axes in the file itself
_HALVES = (onnx_ir.DataType.FLOAT16, onnx_ir.DataType.BFLOAT16)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [x.g for x in node.attribute if x.type == onnx.AttributeProto.GRAPH]


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        yield from (x.name for x in graph.output)
        for inner in graph.node:
            yield from _reads(inner)


def _is_random(node: onnx_ir.Node) -> bool:
    if node.op_type == "Dropout" and len(node.inputs) > 2 and node.inputs[2] is not None:
        training = onnx_ir.convenience.get_const_tensor(node.inputs[2])
        return training is None or bool(training.numpy().any())
    graphs = (x.value for x in node.attributes.values() if x.type is onnx_ir.AttributeType.GRAPH)
    return node.op_type.startswith(_RANDOM) or any(_is_random(x) for g in graphs for x in g)


def _quantises_dynamically(node: onnx_ir.Node) -> bool:
    if node.op_type == "MatMulNBits":
        return node.attributes.get_int("accuracy_level", 0) == 4  # int8 activations
    return node.op_type.startswith("DynamicQuantize")


class Subject:
    def __init__(self, model: Model, folder: Path) -> None:
        """Copies are written to `folder`."""
        if model.path is None:
            raise InputError("only a model in a file can be qualified")
        self.model, self.path, self.folder = model, model.path.absolute(), folder
        self._numbers = itertools.count()
        self.all_nodes = list(model.ir.graph.all_nodes())
        self.dynamic = any(map(_quantises_dynamically, self.all_nodes))
        self.outputs = [x.name for x in model.outputs]
        drawing = filter(_is_random, model.ir.graph)
        self.random = [x.name for node in drawing for x in node.outputs if x.name]

        values = [x for node in self.all_nodes for x in (*node.inputs, *node.outputs) if x]
        attributes = [x for node in self.all_nodes for x in node.attributes.values()]
        tensors = [x.const_value for x in values if x.const_value is not None]
        tensors += [x.value for x in attributes if x.type is onnx_ir.AttributeType.TENSOR]
        types = [x.dtype for x in values] + [x.dtype for x in tensors]
        types += [x.value for x in attributes if x.name in ("to", "dtype")]
        self.half = any(x in _HALVES for x in types)
        self.names = {x.name or "" for x in values} | {x.name or "" for x in self.all_nodes}

    @property
    def files(self) -> list[Path]:
        return [self.path, *sorted({*self.model.files.paths.values()} - {self.path})]

    def info(self) -> ModelIdentity:
        digest = hashlib.sha256()
        for path in self.files:
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
        return ModelIdentity(self.path.name, digest.hexdigest(), len(self.model.ir.graph))

    @functools.cached_property
    def _proto(self) -> onnx.ModelProto:
        """With its nodes named and sorted, and its weights in a file that all copies share."""
        path = self.folder / "model.onnx"
        onnx_ir.save(
            self.model.ir, path, external_data="weights", size_threshold_bytes=_INLINE_BYTES
        )
        return onnx.load(path, load_external_data=False)

    @functools.cached_property
    def nodes(self) -> list[onnx.NodeProto]:
        return list(self._proto.graph.node)

    @functools.cached_property
    def producers(self) -> dict[str, int]:
        return {name: i for i, node in enumerate(self.nodes) for name in node.output if name}

    @functools.cached_property
    def reads(self) -> list[list[str]]:
        """What each node takes from other nodes, its subgraphs included."""
        return [[x for x in _reads(node) if x in self.producers] for node in self.nodes]

    def behind(self, names: Iterable[str], stop: Collection[str] = ()) -> list[int]:
        """The nodes that compute `names` from the inputs and the values in `stop`, in order."""
        found: set[int] = set()
        waiting = [self.producers[name] for name in names if name in self.producers]
        while waiting:
            if (number := waiting.pop()) not in found:
                found.add(number)
                waiting += [self.producers[x] for x in self.reads[number] if x not in stop]
        return sorted(found)

    def copy(self, outputs: Iterable[str], fed: Values | None = None) -> Path:
        """The part that computes `outputs`, whose nodes read `fed` values from new inputs.

        Among the outputs, a fed value's name ends in OWN.
        """
        fed, outputs = fed or {}, list(dict.fromkeys(outputs))
        proto = onnx.ModelProto()
        proto.CopyFrom(self._proto)
        graph = proto.graph
        declared = {x.name: x for x in (*self._proto.graph.value_info, *self._proto.graph.output)}
        for part in ("node", "output", "value_info"):
            graph.ClearField(part)
        for number in self.behind(outputs, fed):
            graph.node.append(self.nodes[number])
            names = graph.node[-1].output
            names[:] = [name + OWN * (name in fed) for name in names]
        for name in outputs:
            graph.output.append(declared.get(name, onnx.ValueInfoProto()))
            graph.output[-1].name = name + OWN * (name in fed)
            if graph.output[-1].type.HasField("tensor_type") and name not in self.outputs:
                graph.output[-1].type.tensor_type.ClearField("shape")
        for name, array in fed.items():
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(array.dtype))
            graph.input.append(helper.make_tensor_value_info(name, kind, array.shape))
        path = self.folder / f"copy-{next(self._numbers)}.onnx"
        path.write_bytes(proto.SerializeToString())
        return path
