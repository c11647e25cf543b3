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

pytestmark = pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda each: each.name)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_matches_the_cpu_provider(architecture, precision):
    assert_matches(architecture.path(), architecture.feeds(), precision)


def test_output_depends_on_the_input(architecture):
    feeds = [architecture.feeds(seed)[0] for seed in (0, 1)]
    first, second = reference_outputs(architecture.path(), feeds)
    assert relative_error(first["output"], second["output"]) > 10 * TOLERANCES["fp16"]
