import pytest

from anygpu.session.cpu import provider
from tests.cli.conftest import cli  # noqa: F401 (a fixture)


@pytest.fixture(params=["gpu", "onnxruntime", "numpy"])
def where(request, device, monkeypatch):
    """Each of the three things that can run a session's model."""
    if request.param == "numpy":
        monkeypatch.setattr(provider, "onnxruntime", lambda: None)
    return device if request.param == "gpu" else "cpu"
