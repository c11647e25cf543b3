"""Writes one model's ONNX files."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import onnx
import torch
from torch.utils._pytree import tree_map_only

from benchmarks import networks, quantise
from benchmarks.architectures import Architecture
from benchmarks.models import Decoder, Inference
from benchmarks.prepare import Files

PRODUCTS = ("mm", "addmm", "bmm", "_scaled_dot_product_flash_attention_for_cpu")


def write(wanted: list[Files]) -> None:
    """The files must differ only in their batch size."""
    model = export(wanted[0].inference)
    for files in wanted:
        files.save_onnx(with_batch(model, files.inference.batch))


def with_batch(model: onnx.ModelProto, batch: int) -> bytes:
    # No node holds the batch size, so one export serves them all. Each file states its size, so
    # that whoever reads it knows as much as torch.compile does.
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = batch
    return model.SerializeToString()


def export(inference: Inference) -> onnx.ModelProto:
    # Fused attention exports with an IsNaN, which the WebGPU provider leaves to the CPU.
    network = networks.build(inference.model, inference.dtype, fused=False)
    # A library's network may hold its batch size in its nodes.
    batch = inference.batch if isinstance(inference.sizes, Architecture) else 1
    example = replace(inference, batch=batch).example()
    carried = inference.sizes.carried if isinstance(inference.sizes, Decoder) else {}
    exported = io.BytesIO()
    # The TorchScript exporter is deprecated, but several times as fast as its successor.
    with warnings.catch_warnings(action="ignore"), _without_products():
        torch.onnx.export(
            network,
            tuple(torch.from_numpy(array) for array in example.values()),
            exported,  # type: ignore[arg-type]
            input_names=list(example),
            output_names=["output", *carried],
            dynamic_axes=_changing_axes(inference),
            opset_version=20,
            dynamo=False,
        )
    model = onnx.load_from_string(exported.getvalue())
    if inference.precision == "qdq":
        return quantise.to_qdq(model, example)
    if inference.precision == "int8":
        return quantise.to_int8(model)
    return quantise.to_int4(model) if inference.precision == "int4" else model


@contextlib.contextmanager
def _without_products() -> Iterator[None]:
    """Tracing needs only their shapes, and most CPUs are very slow at them in float16."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in PRODUCTS:
            library.impl(name, partial(_zeros, getattr(torch.ops.aten, name).default), "CPU")
        library.impl("_convolution", _zeros_of_convolution, "CPU")
        yield


def _zeros_of_convolution(x: Any, weights: Any, _: Any, *settings: Any) -> Any:
    """PyTorch 2.11 cannot convolve on the meta device."""
    stride, padding, dilation, transposed, extra, groups = settings[:6]
    with _untraced():
        sides = []
        for axis, (side, taps) in enumerate(zip(x.shape[2:], weights.shape[2:], strict=True)):
            step, pad, gap, more = (n[axis % len(n)] for n in (stride, padding, dilation, extra))
            lost = gap * (taps - 1) - 2 * pad
            grown, shrunk = (side - 1) * step + lost + more + 1, (side - lost - 1) // step + 1
            sides.append(grown if transposed else shrunk)
        channels = weights.shape[1] * groups if transposed else weights.shape[0]
        return x.new_zeros(x.shape[0], channels, *sides)


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    tracing = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)
    try:
        yield
    finally:
        torch._C._set_tracing_state(tracing)


def _zeros(operator: Any, *arguments: Any, **options: Any) -> Any:
    with _untraced():
        arguments, options = tree_map_only(
            torch.Tensor, lambda x: x.to("meta"), (arguments, options)
        )
        results = operator(*arguments, **options)
        return tree_map_only(torch.Tensor, lambda x: torch.zeros_like(x, device="cpu"), results)


def _changing_axes(inference: Inference) -> dict[str, dict[int, str]]:
    if isinstance(inference.sizes, Decoder):
        axes = {name: {1: "length"} for name in ("input_ids", "position_ids", "output")}
        for present, past in inference.sizes.carried.items():
            axes |= {past: {2: "past"}, present: {2: "total"}}
        return axes | {"attention_mask": {1: "total"}}
    return {name: {1: "length"} for name in inference.example()} if inference.dynamic else {}
