"""A pytest plug-in that notes the shaders that tests ask of a device, and runs none of them.

Every device becomes one with the capabilities of ANYGPU_TEST_PROFILE. Its results are zeros, so
comparisons of arrays are switched off, and a test's verdict means nothing.
"""

import dataclasses
import functools
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import anygpu
from anygpu.backends.base import DeviceInfo, Feature
from anygpu.backends.idle import IdleBackend
from anygpu.runtime.device import device as devices
from anygpu.runtime.device.trust import Trust
from anygpu.runtime.queue import Queue
from tests import checking
from tests.targets.profiles import PROFILES

_shaders = {}  # with the first test that asked for each
_asked = {}  # by the current test, in order


class _Backend(IdleBackend):
    def __init__(self, capabilities):
        features = tuple(sorted(capabilities.features))
        info = DeviceInfo("none:0", "", "recorder", "", "none", "discrete", "", 0, features)
        super().__init__(info, capabilities)

    def pipelines(self, shaders):
        _asked.update(dict.fromkeys(shaders))
        return super().pipelines(shaders)


class _Trusting(Trust):
    def __call__(self, metacommand):
        return True

    presumed = __call__

    def wrong(self, variants):
        return []


def _open(device, spec="auto", *, without=(), **options):
    capabilities = PROFILES[os.environ["ANYGPU_TEST_PROFILE"]]
    if Feature.INT64 in without:  # so that the pairs of words reach every compiler
        features = capabilities.features - {Feature.INT64, Feature.FLOAT64}
        capabilities = dataclasses.replace(capabilities, features=features)
    queue = Queue(_Backend(capabilities))
    device._attach(None if spec == "cpu" else (queue, _Trusting(queue)))


def pytest_configure():
    anygpu.Device.__init__ = _open
    if os.environ["ANYGPU_TEST_PROFILE"] == "unspecialised":
        devices.Options = functools.partial(devices.Options, specialised=False)
    for module, name in [
        (checking, "assert_close"),
        (np.testing, "assert_allclose"),
        (np.testing, "assert_array_equal"),
    ]:
        setattr(module, name, lambda *arguments, **options: None)


def without_masks(items):
    """The profile takes the place of the masks, so one of them is enough."""

    def is_repeat(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        return any(given.get(name, "full") != "full" for name in ("any_device", "gpu_or_cpu"))

    return [item for item in items if not is_repeat(item)]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items[:] = without_masks(items)


def pytest_runtest_logreport(report):
    """A test that misses an error may have made its custom kernel wrong on purpose."""
    if report.when == "call":
        expected_error = report.failed and "DID NOT" in report.longreprtext
        for shader in _asked:
            if not (expected_error and shader.custom):
                _shaders.setdefault(shader, report.nodeid)
        _asked.clear()


def pytest_sessionfinish():
    Path(os.environ["ANYGPU_TEST_SHADERS"]).write_bytes(pickle.dumps(_shaders))
