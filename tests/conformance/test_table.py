"""The support table, and the list that it is made from."""

import pytest

from tests.conformance import table
from tests.conformance.suite import cases, remaining

WRITTEN = table.PATH.read_text(encoding="utf-8")

pytestmark = pytest.mark.skipif(
    table.WITH_VERSION not in WRITTEN, reason="the table is for another version of onnx"
)


def test_the_table_is_current():
    assert table.page() == WRITTEN, "run `python -m tests.conformance.table`"


def test_every_listed_case_exists():
    assert remaining().keys() <= cases().keys()
