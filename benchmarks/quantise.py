"""Quantises exported models: weights to 4 bits, or weights and activations to 8."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.models import Array, Inputs

BLOCK = 32
ZERO_POINT = 8  # what MatMulNBits assumes when it is given none


def _blocks(weights: Array) -> tuple[Array, Array]:
    """Return 4-bit codes and float16 scales for each block of each row."""
    blocks = np.ascontiguousarray(weights, np.float32).reshape(len(weights), -1, BLOCK)
    scales = (np.abs(blocks).max(axis=-1, keepdims=True) / (ZERO_POINT - 1)).astype(np.float16)
    return (np.rint(blocks / scales.astype(np.float32)) + ZERO_POINT).astype(np.uint8), scales


def rounded_to_int4(weights: Array) -> Array:
    """Return what the weights (outputs, inputs) of a linear layer become in `to_int4`."""
    codes, scales = _blocks(weights)
    return ((codes.astype(np.float32) - ZERO_POINT) * scales).reshape(weights.shape)


def to_int4(model: onnx.ModelProto) -> onnx.ModelProto:
    """Make every product with weights a MatMulNBits."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type != "MatMul" or (name := node.input[1]) not in constants:
            continue
        weights = numpy_helper.to_array(constants[name]).T
        codes, scales = _blocks(weights)
        packed = codes[..., ::2] | codes[..., 1::2] << 4
        constants[name].CopyFrom(numpy_helper.from_array(packed, name))
        graph.initializer.append(numpy_helper.from_array(scales.ravel(), f"{name}.scales"))
        node.op_type, node.domain = "MatMulNBits", "com.microsoft"
        node.input.append(f"{name}.scales")
        attributes = {"N": len(weights), "K": weights.shape[1], "bits": 4, "block_size": BLOCK}
        node.attribute.extend(helper.make_attribute(*each) for each in attributes.items())
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def to_int8(model: onnx.ModelProto) -> onnx.ModelProto:
    """Make every product with weights a MatMulInteger, with ONNX Runtime's dynamic quantiser."""
    from onnxruntime.quantization import quantize_dynamic

    return _quantised(model, partial(quantize_dynamic, op_types_to_quantize=["MatMul"]))


def to_qdq(model: onnx.ModelProto, example: Inputs) -> onnx.ModelProto:
    """Put QuantizeLinear and DequantizeLinear around its operators, with this example's ranges."""
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    examples = iter([example])

    class Reader(CalibrationDataReader):
        def get_next(self) -> Inputs | None:
            return next(examples, None)

    # A range that held an attention mask's bias would round every score to zero.
    kinds = ["MatMul"] if "attention_mask" in example else None
    quantiser = partial(quantize_static, calibration_data_reader=Reader())
    return _quantised(model, partial(quantiser, op_types_to_quantize=kinds))


def _quantised(model: onnx.ModelProto, quantiser: Callable[..., None]) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        # With the full range, the reference's products would saturate on CPUs without VNNI.
        quantiser(source, result, per_channel=True, reduce_range=True)
        quantised = onnx.load(result)
    # These shapes have a batch of one.
    del quantised.graph.value_info[:]
    return quantised
