import functools

import pytest

import anygpu
from tests.language import folders


@pytest.fixture(scope="session")
def load(device):
    """A tiny model, which the tests share."""

    @functools.cache
    def loaded(*recipe):
        return anygpu.LanguageModel(folders.tiny(*recipe), device, fallback=False)

    return loaded


@pytest.fixture
def llama(load):
    return load("llama")
