"""Writes one model's ONNX files."""

import io
import warnings

import numpy as np
import onnx
import torch

from benchmarks import networks
from benchmarks.models import Inference
from benchmarks.prepare import Files


def write(wanted: list[Files]) -> None:
    """The files must differ only in their batch size."""
    inference = wanted[0].inference
    model = _export(Inference(inference.model, precision=inference.dtype))
    # No node holds the batch size, so one export serves them all. Each file states its size, so
    # that whoever reads it knows as much as torch.compile does.
    for files in wanted:
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.shape.dim[0].dim_value = files.inference.batch
        files.save_onnx(model.SerializeToString())


def _export(inference: Inference) -> onnx.ModelProto:
    # Fused attention exports with an IsNaN, which the WebGPU provider leaves to the CPU.
    network = networks.build(inference.model, inference.dtype, fused_attention=False)
    example = inference.draw(np.random.default_rng(0))
    exported = io.BytesIO()
    # The TorchScript exporter is deprecated, but several times as fast as its successor.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            tuple(torch.from_numpy(array) for array in example.values()),
            exported,  # type: ignore[arg-type]
            input_names=list(example),
            output_names=["output"],
            opset_version=20,
            dynamo=False,
        )
    return onnx.load_from_string(exported.getvalue())
