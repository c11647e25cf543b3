"""The shaders that the tests use compile to Metal, to HLSL and, with NVRTC, to PTX."""

import re
import sys

import pytest

from anygpu.backends.base import Shader
from anygpu.errors import CompileError
from tests.targets import compilers, corpus
from tests.targets.emulation import kernels as emulation

needs_nvrtc = pytest.mark.skipif(sys.platform == "darwin", reason="NVRTC has no build for macOS")

# Slang passes these on, though Metal has none of them.
NOT_METAL = r"\b(precise|double|groupshared|Interlocked\w+|Wave\w+|as(float|u?int))\b"


def check_layout(code):
    """The runtime writes 8 bytes for each slot and then 4 for each parameter, without gaps."""
    members = re.search(r"struct \w*Parameters_0\s*\{(.*?)\}", code, re.DOTALL)[1]
    assert re.fullmatch(r"(\s*uint2 \w+;)+(\s*int \w+;)*\s*", members), members


def check_metal(shader):
    code = compilers.to_metal(shader)
    code = re.sub(r"(?m)^#line.*\n", "", code)
    assert "[[kernel]] void run(" in code
    assert "#pragma METAL fp math_mode(safe)" in code, "Metal would use fast math"
    assert not re.search(NOT_METAL, code), re.search(NOT_METAL, code)
    check_layout(code)
    if sys.platform == "linux":
        emulation.check_types(code)


def check_hlsl(shader):
    check_layout(re.sub(r"(?m)^#line.*\n", "", compilers.to_hlsl(shader)))


def check_cuda(shader):
    code = compilers.to_ptx(shader)
    assert ".entry run(" in code
    if shader.custom is None:
        assert ".maxntid" in code, "its registers may not fit a workgroup"
        assert "vote." not in code, "Slang tracks the active lanes"


def test_constants_are_linked_in():
    source = """
[vk::constant_id(0)] const int c0 = 1;
[vk::constant_id(1)] const int c1 = 1;
RWStructuredBuffer<int> y;
[numthreads(1, 1, 1)] void run() { y[c0] = c1; }
"""
    assert "[int(7)] = int(-2147483648)" in compilers.to_hlsl(Shader(source, (7, -(2**31))))


@pytest.mark.parametrize(("own", "size"), [("", 32), ("[WaveSize(16)]", 16)])
def test_direct3ds_waves_are_pinned_unless_the_kernel_does_that(own, size):
    source = f"""RWStructuredBuffer<uint> y;
        {own} [numthreads(64, 1, 1)] void run() {{ y[0] = WaveGetLaneCount(); }}"""
    code = compilers.to_hlsl(Shader(source, subgroup=32))
    assert re.findall(r"WaveSize\((\d+)\)", code) == [str(size)]


def test_metal():
    compilers.assert_all_pass(corpus.sample("metal"), check_metal)


def test_hlsl_and_that_the_corpus_has_every_portable_kernel():
    shaders = corpus.sample("d3d12")
    compilers.assert_all_pass(shaders, check_hlsl)
    assert not corpus.portable_files().difference(*map(corpus.files_of, shaders))


@needs_nvrtc
def test_cuda():
    compilers.assert_all_pass(corpus.sample("cuda"), check_cuda)


@needs_nvrtc
def test_nvrtc_refuses_what_only_slang_accepts():
    source = """
        RWStructuredBuffer<float> y;
        float broken() { __intrinsic_asm "nonsense()"; }
        [numthreads(1, 1, 1)] void run() { y[0] = broken(); }
    """
    with pytest.raises(CompileError, match=r"nvrtc.*nonsense"):
        compilers.to_ptx(Shader(source))


@pytest.mark.slow
def test_all_in_metal():
    compilers.assert_all_pass(corpus.shaders_of("metal", "all"), check_metal)


@needs_nvrtc
@pytest.mark.slow
def test_all_in_cuda():
    compilers.assert_all_pass(corpus.shaders_of("cuda", "all"), check_cuda)
