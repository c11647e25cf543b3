"""Tensors whose bytes lie outside the parsed model: in files beside it, or in its own."""

import os
from collections.abc import Iterable, Iterator, Mapping

import onnx
import onnx_ir

from anygpu.ir.dtypes import Array
from anygpu.module.function import Extent
from anygpu.onnx.files import LARGEST_SMALL, ModelFiles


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


def _found(files: ModelFiles, tensor: onnx_ir.TensorProtocol) -> onnx_ir.TensorProtocol:
    if not isinstance(tensor, onnx_ir.ExternalTensor):
        return tensor
    location, start, size = os.fsdecode(tensor.location), tensor.offset or 0, tensor.nbytes
    contents, shape = files.open(location), tensor.shape
    if tensor.length and tensor.length != size:
        needs = f"{tensor.dtype}{shape} needs {size:,}"
        raise files.fault(location, f"where {tensor.name!r} has {tensor.length:,} bytes; {needs}")
    if len(contents) < start + size:
        needs = f"it has {len(contents):,} bytes, and {tensor.name!r} ends at {start + size:,}"
        raise files.fault(location, f"which is truncated: {needs}")
    data = contents[start : start + size]
    if size <= LARGEST_SMALL:
        files.small[data.tobytes()] = Extent(location, start, size)
    if tensor.dtype.bitwidth < 8:
        return onnx_ir.PackedTensor(data, tensor.dtype, shape=shape, name=tensor.name)
    array = data.view(tensor.dtype.numpy()).reshape(shape.numpy())
    return onnx_ir.Tensor(array, tensor.dtype, name=tensor.name)


def attach(model: onnx_ir.Model, files: ModelFiles) -> None:
    """Replace each reference to a file by the bytes that it stands for."""
    for graph in model.graphs():
        for weight in graph.initializers.values():
            if weight.const_value is not None:
                weight.const_value = _found(files, weight.const_value)
        for node in graph:
            for name, x in list(node.attributes.items()):
                if x.type is onnx_ir.AttributeType.TENSOR:
                    node.attributes[name] = onnx_ir.AttrTensor(name, _found(files, x.value))
                elif x.type is onnx_ir.AttributeType.TENSORS:
                    tensors = [_found(files, tensor) for tensor in x.value]
                    node.attributes[name] = onnx_ir.AttrTensors(name, tensors)
