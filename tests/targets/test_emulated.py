"""Slang's Metal and CUDA give right results when they run as C++ on this processor."""

import sys

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.backends.base import Shader
from anygpu.errors import CompileError, DeviceError
from anygpu.runtime.device.self_test import self_test
from anygpu.runtime.device.trust import Trust
from anygpu.runtime.queue import Queue
from tests.checking import check, random
from tests.kernels.test_teams import check_team
from tests.targets.emulation import kernels
from tests.targets.emulation.backend import EmulatedBackend

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the emulation needs glibc")


def emulated(target):
    queue, device = Queue(EmulatedBackend(target)), anygpu.Device("cpu")
    device._attach((queue, Trust(queue)))
    return device


@pytest.fixture(scope="module", params=["metal", "cuda"])
def device(request):
    return emulated(request.param)


def test_the_self_test(device):
    assert self_test(device._queue) == ""


@pytest.mark.parametrize("rows", [1, 37])
def test_a_product(device, rows):
    a, b = random(rows, 72, dtype="float16"), random(72, 40, dtype="float16")
    check(device, lambda a, b: ops.relu(a @ b), a, b)


@pytest.mark.parametrize("queries", [1, 9])
def test_attention(device, queries):
    check(device, ops.attention, random(2, queries, 32), random(2, 37, 32), random(2, 37, 16))


@pytest.mark.parametrize("parts", [3, 19, 96])
def test_a_team_that_is_no_power_of_two(device, parts):
    check_team(device, parts)


def test_a_vector_is_not_taken_for_its_first_element():
    with pytest.raises(CompileError, match="cannot convert"):
        kernels.check_types("[[kernel]] void run(uint4 device* x [[buffer(1)]])\n{ uint y = *x; }")


@pytest.mark.parametrize(
    ("statement", "fault"),
    [("if (i > 0) y[0] = shuffle(i);", "never come"), ("y[i] = 1;", "out of bounds")],
)
def test_what_would_end_a_cuda_context_is_noticed(statement, fault):
    source = f"""#define THREADS 32
        ConstantBuffer<int4> parameters;
        RWStructuredBuffer<float> y;
        float shuffle(float x) {{ __intrinsic_asm "__shfl_xor_sync(0xFFFFFFFF, $0, 1)"; }}
        [numthreads(THREADS, 1, 1)] void run(uint i: SV_GroupIndex) {{ {statement} }}
    """
    memory = np.zeros(16, np.uint8)
    with pytest.raises(DeviceError, match=fault):
        kernels.Kernel(Shader(source), "cuda")((1, 1, 1), [memory, memory])
