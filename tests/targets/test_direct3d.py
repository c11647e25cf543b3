"""What only a Direct3D 12 device does. `scripts/test.py --direct3d` runs this under Wine."""

import ctypes
from ctypes import c_void_p

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.backends import slang
from tests import tested
from tests.checking import check, random
from tests.targets import compilers

pytestmark = pytest.mark.skipif(not tested.name().startswith("d3d12"), reason="it is not tested")

MOST_IN_A_VIEW = 2**27
CREATE_UNORDERED_ACCESS_VIEW, MOST_METHODS = 19, 96  # in the table of ID3D12Device
ELEMENTS_AT = 16  # in D3D12_UNORDERED_ACCESS_VIEW_DESC


@pytest.fixture
def views(device):
    """The elements of each view that is made meanwhile. vkd3d would not refuse too many."""
    table = c_void_p.from_address(device._queue.backend.device.native_handles[0].value)
    original, counts = table.value, []
    methods = (c_void_p * MOST_METHODS).from_buffer_copy(
        ctypes.string_at(original, 8 * MOST_METHODS)
    )
    signature = ctypes.CFUNCTYPE(None, *[c_void_p] * 5)
    create = signature(methods[CREATE_UNORDERED_ACCESS_VIEW])

    @signature
    def noting(*arguments):
        counts.append(ctypes.c_uint32.from_address(arguments[3] + ELEMENTS_AT).value)
        create(*arguments)

    methods[CREATE_UNORDERED_ACCESS_VIEW] = ctypes.cast(noting, c_void_p)
    table.value = ctypes.addressof(methods)
    yield counts
    table.value = original


def test_the_built_in_kernels_use_waves(device, monkeypatch):
    backend, shaders = device._queue.backend, []
    pipelines = backend.pipelines
    monkeypatch.setattr(backend, "pipelines", lambda x: shaders.extend(x) or pipelines(x))
    check(device, ops.softmax, random(3, 701))
    (shader,) = shaders
    assert shader.subgroup == device.capabilities.subgroup > 0
    assert b"waveReadLaneAt" in compilers.to_dxil(shader, "sm_6_0", slang.Format.DXIL_ASSEMBLY)


def test_a_buffer_may_have_more_elements_than_a_view(device, views):
    x, places = np.zeros(MOST_IN_A_VIEW + 64, np.int32), np.int32([3, -65, -64, -1])
    x[places] = 1, 2, 3, 4
    graph = anygpu.Graph()
    y = ops.gather(graph.input("x", x.shape, x.dtype), graph.input("i", (4,), "int32"))
    assert device.compile(graph, {"y": y})(x=x, i=places % x.size)["y"].tolist() == [1, 2, 3, 4]
    assert max(views, default=0) <= MOST_IN_A_VIEW


def test_a_long_sum_of_narrow_integers(device):
    check(device, lambda x: ops.reduce_sum(x, (1,)), np.ones((3, 41001), np.uint16))
