"""Fixtures for every test. Without a Vulkan driver the GPU tests fail; they never skip."""

import gc
import itertools
import os
import shutil
import signal
import zlib

import pytest

import anygpu
from anygpu.backends import cache
from anygpu.backends.vulkan.instance import validation_messages
from anygpu.module import file
from anygpu.runtime.device import opening
from anygpu.runtime.queue import Queue
from anygpu.runtime.submission import Submission
from tests import masks, tested

# A job in the background inherits an ignored Ctrl-C, and would hand that on to the tests' programs.
signal.signal(signal.SIGINT, signal.default_int_handler)

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}

_SAMPLED_ONE_IN = 16
_tests = itertools.count()


def pytest_addoption(parser):
    parser.addoption("--device", help="the device to test on, in place of vulkan")
    parser.addoption("--masks", help="the only masks to test under, such as full,floor")


def pytest_configure(config):
    """Before collection, and in the environment, so that workers and programs inherit it."""
    if name := config.getoption("--device"):
        os.environ[tested.VARIABLE] = name


def pytest_generate_tests(metafunc):
    if "any_device" in metafunc.fixturenames:
        is_of_kernels = metafunc.definition.path.parent.name == "kernels" and tested.is_native()
        names = [*masks.names(), *(masks.SINGLE_MASKS if is_of_kernels else ())]
        if chosen := metafunc.config.getoption("--masks"):
            names = [name for name in names if name in chosen.split(",")]
        metafunc.parametrize("any_device", names, indirect=True, scope="session")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The floor lacks each of the single features too, so a sample serves unless all are asked."""
    for item in items:
        mask = item.callspec.params.get("any_device") if hasattr(item, "callspec") else None
        if mask in masks.SINGLE_MASKS and zlib.crc32(item.name.encode()) % _SAMPLED_ONE_IN:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def device():
    return anygpu.Device(tested.name())


@pytest.fixture(scope="session")
def any_device(request):
    """The device as it is, with bound buffers in place of addresses, and masked to the floor."""
    return masks.opened(request.param)


@pytest.fixture(scope="module", autouse=True)
def earlier_objects_are_frozen():
    """Millions outlive their tests, and would make each collection of garbage take seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def validation_layer_is_silent():
    yield
    messages = validation_messages.copy()
    validation_messages.clear()
    assert not messages


@pytest.fixture(autouse=True)
def modules_are_the_tests_own(tmp_path_factory):
    """Or a test that changes the compiler would get, and leave, another's module."""
    usual, file.FOLDER = file.FOLDER, str(tmp_path_factory.getbasetemp() / f"modules{next(_tests)}")
    yield
    shutil.rmtree(file.FOLDER, ignore_errors=True)
    file.FOLDER = usual


@pytest.fixture
def first_use(monkeypatch, tmp_path):
    """Devices are opened as on a new machine, but for the shaders that Slang has compiled."""
    (shaders := cache.directory() / "shaders").mkdir(parents=True, exist_ok=True)
    (tmp_path / "shaders").symlink_to(shaders)
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(opening, "_opened", {})
    monkeypatch.setattr(opening, "_verdicts", {})


@pytest.fixture
def transfers(monkeypatch):
    """The bytes that go up and down, by the only two ways that there are."""
    moved, start, download = {"up": 0, "down": 0}, Submission.start, Queue.download

    def counted_start(submission, plan, *others):
        moved["up"] += sum(each.size for each in plan.inputs.values())
        moved["down"] += sum(each.size for each in plan.outputs.values())
        return start(submission, plan, *others)

    def counted_download(queue, span):
        moved["down"] += span.size
        return download(queue, span)

    monkeypatch.setattr(Submission, "start", counted_start)
    monkeypatch.setattr(Queue, "download", counted_download)
    return moved
