"""A pytest plug-in that puts an emulation in place of every GPU.

pytest -p tests.targets.emulation.plugin --emulate metal tests/kernels
"""

import pytest

import anygpu
from anygpu.runtime.device.trust import Trust
from anygpu.runtime.queue import Queue
from tests.targets.emulation.backend import EmulatedBackend
from tests.targets.recorder import without_masks


def pytest_addoption(parser):
    parser.addoption("--emulate", choices=["metal", "cuda"], help="the language to run")


def pytest_configure(config):
    queue = Queue(EmulatedBackend(config.getoption("--emulate")))
    gpu = queue, Trust(queue)

    def attach(device, spec="auto", **options):
        device._attach(None if spec == "cpu" else gpu)

    anygpu.Device.__init__ = attach


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items[:] = without_masks(items)
