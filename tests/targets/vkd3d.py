"""A pytest plug-in for Direct3D 12 under Wine, which tells vkd3d's faults from ours."""

import contextlib
import ctypes
import functools
import re
import sys
import tomllib
from pathlib import Path

import pytest

import anygpu
from anygpu.backends import slang
from tests import tested
from tests.targets import compilers, corpus

LIMITS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))

passed_files = set()  # of the shaders of the tests that have passed
_shaders = set()  # that the current test or graph has asked for


class Limit(anygpu.UnsupportedError):
    """A shader has failed in the way that vkd3d is known to fail on what it holds."""


def is_tested():
    is_wine = sys.platform == "win32" and hasattr(ctypes.windll.ntdll, "wine_get_version")
    return is_wine and tested.name().startswith("d3d12")


def _raise_if_known(kind, shaders):
    for shader in shaders:
        code = compilers.to_dxil(shader, "sm_6_0", slang.Format.DXIL_ASSEMBLY).decode()
        for limit in LIMITS[kind]:
            if re.search(limit["dxil"], code):
                raise Limit(limit["reason"])


@functools.cache
def _watch_pipelines():
    from anygpu.backends.slangpy.pipelines import Pipelines

    get, create = Pipelines.get, Pipelines._create

    def noting(pipelines, shaders):
        if pipelines._access.target == "d3d12":
            _shaders.update(shaders)
        return get(pipelines, shaders)

    def explaining(*arguments):
        try:
            return create(*arguments)
        except RuntimeError as error:
            if "createComputePipeline" in str(error):
                _raise_if_known("refused", arguments[-1:])
            raise

    Pipelines.get, Pipelines._create = noting, explaining


@contextlib.contextmanager
def known_limits(wrong_result=AssertionError):
    """Turns the failures that vkd3d.toml explains into `Limit`, and leaves any other as it is."""
    if is_tested():
        _watch_pipelines()
    _shaders.clear()
    try:
        yield
    except wrong_result:
        _raise_if_known("mistranslated", _shaders)
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with known_limits():
        result = yield
    passed_files.update(*map(corpus.files_of, _shaders))
    return result


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    reasons = {test: x["reason"] for kind in LIMITS.values() for x in kind for test in x["tests"]}
    for item in items:
        if is_tested() and (reason := reasons.get(item.nodeid)):
            item.add_marker(pytest.mark.xfail(reason=reason, raises=Limit, strict=True))
    items.sort(key=lambda item: item.path.name == "every_kernel.py")
