import contextlib

import pytest


@pytest.fixture
def hands_off(monkeypatch):
    """Within it, anygpu may not submit, wait, allocate or compile on a device."""

    @contextlib.contextmanager
    def forbidding(gpu):
        with monkeypatch.context() as patch:
            for name in ("submit", "wait", "allocate", "pipelines"):
                patch.setattr(gpu._queue.backend, name, lambda *_, name=name: pytest.fail(name))
            yield

    return forbidding
