"""A masked device notices a built-in kernel that goes beyond its mask."""

import pytest

from anygpu.backends.base import Shader
from tests import masks, tested

SOURCE = """
[[vk::binding(1)]] RWStructuredBuffer<uint> y;
groupshared uint memory[{words}];
[shader("compute")] [numthreads({threads}, 1, 1)]
void run(uint i: SV_GroupIndex)
{{
    memory[i] = y[i];
    GroupMemoryBarrierWithGroupSync();
    uint x = memory[y[0]];
    y[i] = uint({result});
}}
"""


@pytest.mark.skipif(not tested.is_native(), reason="only Vulkan's shaders are read")
@pytest.mark.parametrize(
    ("mask", "change", "message"),
    [
        ("floor", {"threads": 512}, "256 in all"),
        ("floor", {"words": 8193}, "32,772 bytes of shared memory"),
        ("without_float16", {"result": "half(x) * half(x)"}, "needs float16"),
        ("without_int64", {"result": "uint64_t(x) * x >> 32"}, "needs int64"),
        ("without_subgroups", {"result": "WaveActiveSum(x)"}, "subgroup"),
    ],
)
def test_a_shader_beyond_the_mask_fails_its_test(mask, change, message):
    source = SOURCE.format(**{"words": 512, "threads": 64, "result": "x"} | change)
    with pytest.raises(AssertionError, match=message):
        masks.opened(mask)._queue.backend.pipelines([Shader(source)])
