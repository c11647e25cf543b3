"""Well-known architectures, with seeded weights, so that they need no network."""

import pytest

from tests.models.architectures import ARCHITECTURES
from tests.models.matching import (
    PRECISIONS,
    TOLERANCES,
    assert_matches,
    reference_outputs,
    relative_error,
)

# They have many shaders each, which a software driver is slow to compile.
SLOW_IN_FP16 = {
    "convnext",
    "densenet",
    "diffusion",
    "mobilenet-v3",
    "rrdb",
    "swin",
    "u2net",
    "yolo",
}


def case(architecture, precision):
    is_slow = precision == "fp16" and architecture.family in SLOW_IN_FP16
    name = f"{precision}-{architecture.name}"
    return pytest.param(architecture, precision, id=name, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize(
    ("architecture", "precision"), [case(x, each) for each in PRECISIONS for x in ARCHITECTURES]
)
def test_matches_the_cpu_provider(architecture, precision):
    assert_matches(architecture.path(), architecture.feeds(), precision)


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda each: each.name)
def test_output_depends_on_the_input(architecture):
    feeds = [architecture.feeds(seed)[0] for seed in (0, 1)]
    first, second = reference_outputs(architecture.path(), feeds)
    assert relative_error(first["output"], second["output"]) > 10 * TOLERANCES["fp16"]
