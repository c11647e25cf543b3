"""The shaders that the tests use compile to DXIL that Microsoft's validator accepts.

Only SlangPy's wheel for Windows has that validator. `scripts/test.py --windows` runs it under Wine.
"""

import functools
import struct
import sys

import pytest

from anygpu.backends import slang
from anygpu.backends.base import Shader
from anygpu.errors import CompileError
from tests.targets import compilers, corpus, validator

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="this is not Windows")

SHADER_MODELS = {"floor": "sm_6_0", "d3d12": "sm_6_6", "unspecialised": "sm_6_6"}
SIGNATURE = slice(4, 20)
SMALL = "RWStructuredBuffer<uint> y; [numthreads(8, 1, 1)] void run() { y[0] = 1; }"


def check(model, shader):
    container = compilers.to_dxil(shader, model)
    assert container.startswith(b"DXBC") and any(container[SIGNATURE]), "it is not signed"
    complaint = validator.complaint(container)
    assert complaint is None, complaint


def test_a_shader_that_breaks_a_rule_of_dxil_is_refused():
    source = """
        RWStructuredBuffer<uint> y;
        groupshared uint too_much[9000];
        [numthreads(8, 1, 1)] void run(uint i: SV_GroupIndex)
        {
            too_much[y[i]] = i;
            GroupMemoryBarrierWithGroupSync();
            y[i] = too_much[i];
        }
    """
    with pytest.raises(CompileError, match="Total Thread Group Shared Memory"):
        compilers.to_dxil(Shader(source), "sm_6_0")


def test_the_validator_notices_a_container_that_contradicts_its_shader():
    container = compilers.to_dxil(Shader(SMALL), "sm_6_0")
    assert validator.complaint(container) is None
    threads, others = struct.pack("<3I", 8, 1, 1), struct.pack("<3I", 9, 1, 1)
    assert threads in container
    assert "Validation failed" in validator.complaint(container.replace(threads, others))


def test_float64_is_not_rounded_to_float32():
    def roundings(shader):
        return compilers.to_dxil(shader, "sm_6_6", slang.Format.DXIL_ASSEMBLY).count(b"fptrunc")

    built_in = SMALL.replace("<uint>", "<double>").replace("= 1", "= floor(y[1])")
    assert roundings(Shader(built_in)) == 1
    shaders = corpus.shaders_of("d3d12", "kernels")
    (ours,) = (shader for shader, test in shaders.items() if "test_whole_float64" in test)
    assert roundings(ours) == 0


def test_a_short_reduction_whose_length_is_a_parameter():
    shaders = corpus.shaders_of("unspecialised", "kernels")
    pooling = {shader: test for shader, test in shaders.items() if "test_pooling" in test}
    compilers.assert_all_pass(pooling, functools.partial(check, "sm_6_6"))


@pytest.mark.parametrize("profile", [profile for profile, _ in corpus.SAMPLED_FOR_DIRECT3D])
def test_a_sample(profile):
    model = SHADER_MODELS[profile]
    compilers.assert_all_pass(corpus.sample(profile), functools.partial(check, model))


@pytest.mark.slow
@pytest.mark.parametrize(("profile", "tests"), corpus.FOR_DIRECT3D)
def test_all(profile, tests):
    model = SHADER_MODELS[profile]
    compilers.assert_all_pass(corpus.shaders_of(profile, tests), functools.partial(check, model))
