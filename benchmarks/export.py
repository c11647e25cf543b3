"""Writes one model's ONNX files or its references: the slow jobs that `prepare` runs at once.

Usage: python -m benchmarks.export {onnx,references} FOLDER WORKLOAD...
"""

import io
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

from benchmarks import networks
from benchmarks.prepare import Files, Sample
from benchmarks.workloads import INFERENCES, TOLERANCE, Inference, relative_error


def write_onnx(workloads: list[Inference], folder: Path) -> None:
    import onnx

    # Fused attention exports with an IsNaN, which the WebGPU provider leaves to the CPU.
    network = networks.build(workloads[0].model, fused_attention=False)
    example = Inference(workloads[0].model, batch=1).draw(np.random.default_rng(0))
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
    model = onnx.load_from_string(exported.getvalue())
    # No node holds the batch size, so one export serves them all. Each file states its size, so
    # that whoever reads it knows as much as torch.compile does.
    for workload in workloads:
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.shape.dim[0].dim_value = workload.batch
        Files(workload, folder).save_onnx(model.SerializeToString())


def write_references(workloads: list[Inference], folder: Path) -> None:
    network = networks.build(workloads[0].model, fused_attention=True).float()
    random = np.random.default_rng()

    def sample(workload: Inference) -> Sample:
        inputs = workload.draw(random)
        tensors = (torch.from_numpy(array) for array in inputs.values())
        output = network(*(each.float() if each.is_floating_point() else each for each in tensors))
        return Sample(inputs, output.numpy())

    for workload in workloads:
        timed, unseen = sample(workload), sample(workload)
        difference = relative_error(timed.reference, unseen.reference)
        assert 10 * TOLERANCE <= difference < float("inf"), (
            f"{workload.name}: two inputs' references differ by {difference:.1%}, "
            "so the check could not tell a stale result from a right one"
        )
        Files(workload, folder).save_samples(timed, unseen)


if __name__ == "__main__":
    job, destination, *names = sys.argv[1:]
    write = {"onnx": write_onnx, "references": write_references}[job]
    write([INFERENCES[name] for name in names], Path(destination))
