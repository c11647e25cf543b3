"""Draws fresh inputs for one model, and computes their float32 references with PyTorch."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from benchmarks import export, networks, quantise
from benchmarks.models import TOLERANCE, Array, Encoder, Inference, Inputs, cast, relative_error
from benchmarks.prepare import ROLES, Files, Sample

LARGEST_BATCH = 32  # that is computed; a larger one has these rows, in a random order


def write(wanted: list[Files]) -> None:
    """The files must have the same weights."""
    first = wanted[0].inference
    compute = (_int8_reference if first.int8 else _reference)(first)
    random = np.random.default_rng()

    # Weights and inputs are exact in float16, so both precisions share their references.
    @cache
    def sample(role: str, batch: int) -> Sample:
        if batch <= LARGEST_BATCH:
            inputs = Inference(first.model, batch, "float32").draw(random)
            return Sample(inputs, compute(inputs))
        few, rows = sample(role, LARGEST_BATCH), random.integers(0, LARGEST_BATCH, batch)
        return Sample({name: x[rows] for name, x in few.inputs.items()}, few.reference[rows])

    for files in wanted:
        inference = files.inference
        samples = [sample(role, inference.batch) for role in ROLES]
        difference = relative_error(*(each.reference for each in samples))
        assert 10 * TOLERANCE <= difference < float("inf"), (
            f"{inference.name}: two inputs' references differ by {difference:.1%}, "
            "so the check could not tell a stale result from a right one"
        )
        files.save_samples([Sample(cast(x.inputs, inference.dtype), x.reference) for x in samples])


def _reference(inference: Inference) -> Callable[[Inputs], Array]:
    network = networks.build(inference.model, "float32", fused=True)
    if inference.precision == "int4":
        for layer in network.modules():
            if isinstance(layer, torch.nn.Linear):
                rounded = torch.from_numpy(quantise.rounded_to_int4(layer.weight.numpy()))
                layer.weight = torch.nn.Parameter(rounded, requires_grad=False)
    # One core would take minutes over the largest models.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network.to(device)

    def compute(inputs: Inputs) -> Array:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            outputs = network(*(torch.from_numpy(x).to(device) for x in inputs.values()))
        return (outputs[0] if isinstance(outputs, tuple) else outputs).cpu().numpy()

    if inference.dynamic and isinstance(inference.sizes, Encoder):
        return lambda inputs: np.concatenate([compute(x) for x in inference.sizes.calls(inputs)])
    return compute


def _int8_reference(inference: Inference) -> Callable[[Inputs], Array]:
    """Run the quantised model as it is written: in float32, between its roundings."""
    import onnxruntime

    model = export.with_batch(export.export(inference), inference.batch)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]
