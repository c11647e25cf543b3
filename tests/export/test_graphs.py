"""A sample of the generated graphs. `python -m tests.export.graphs` runs a thousand."""

from tests.export import graphs


def test_a_sample(tmp_path):
    assert not graphs.faults(tmp_path, graphs.generated(0), 12)
