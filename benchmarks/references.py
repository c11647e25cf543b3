"""Draws fresh inputs for one model, and computes their float32 references on the CPU."""

from functools import cache

import numpy as np
import torch

from benchmarks import networks
from benchmarks.models import TOLERANCE, Inference, cast, relative_error
from benchmarks.prepare import ROLES, Files, Sample


def write(wanted: list[Files]) -> None:
    model = wanted[0].inference.model
    network = networks.build(model, "float32", fused_attention=True)
    random = np.random.default_rng()

    # Weights and inputs are exact in float16, so both precisions share their references.
    @cache
    def sample(role: str, batch: int) -> Sample:
        inputs = Inference(model, batch, "float32").draw(random)
        return Sample(inputs, network(*map(torch.from_numpy, inputs.values())).numpy())

    for files in wanted:
        inference = files.inference
        samples = [sample(role, inference.batch) for role in ROLES]
        difference = relative_error(*(each.reference for each in samples))
        assert 10 * TOLERANCE <= difference < float("inf"), (
            f"{inference.name}: two inputs' references differ by {difference:.1%}, "
            "so the check could not tell a stale result from a right one"
        )
        files.save_samples([Sample(cast(x.inputs, inference.dtype), x.reference) for x in samples])
