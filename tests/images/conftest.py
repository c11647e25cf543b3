import pytest


@pytest.fixture(scope="session", params=["gpu", "cpu"])
def either(request, device):
    """The same program must give the same pictures with no GPU."""
    return device if request.param == "gpu" else "cpu"
