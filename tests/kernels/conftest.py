"""Some drivers have no 64-bit types. The tests of those are skipped there, and nowhere else."""

import pytest

import anygpu
from tests import masks


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except anygpu.UnsupportedError as error:
        for feature in {"float64", "int64"} - set(masks.opened("full").info.features):
            if str(error).endswith(f"the device has no {feature}"):
                pytest.skip(str(error))
        raise
