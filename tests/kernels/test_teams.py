"""Threads that add up together, in numbers that are no power of two."""

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.kernels.codegen.builder import template
from tests.checking import check, kernels, random

REDUCING = """
StructuredBuffer<float> x;
RWStructuredBuffer<float> y;

[numthreads(THREADS, 1, 1)]
void reducing(uint i: SV_GroupIndex) { y[i] = team_sum(x[i], i) + 1000 * team_max(x[i], i); }
"""
EXCHANGE = "#define exchange(x, distance) WaveReadLaneAt(x, WaveGetLaneIndex() ^ distance)"


def check_team(device, parts, subgroup=0):
    """Each of its parts is a subgroup, or else a thread. The workgroup holds two if it can."""
    team = parts * max(subgroup, 1)
    threads = team * min(256 // team, 2)

    def reference(x):
        teams = x.reshape(-1, team)
        return (teams.sum(1) + 1000 * teams.max(1)).repeat(team)

    sizes = {"SUBGROUP": subgroup, "TEAM": team, "THREADS": threads}
    lines = [f"#define {name} {size}" for name, size in sizes.items()]
    lines += [EXCHANGE * bool(subgroup), template("rows/team.slang"), REDUCING]
    kernel = anygpu.Kernel("\n".join(lines), numpy=reference)
    x = np.random.default_rng(parts).permutation(threads).astype(np.float32) + 1
    check(device, lambda x: kernel(x, outputs=[(x.shape, x.dtype)], groups=[1]), x, tolerance=1e-7)


@pytest.mark.parametrize("parts", [3, 9, 12, 19, 96, 255])
def test_every_member_counts_once(any_device, parts):
    subgroup = any_device.capabilities.subgroup
    check_team(any_device, parts, subgroup if parts * subgroup <= 256 else 0)


@pytest.mark.parametrize(("depth", "columns"), [(384, 384), (576, 1536), (768, 768), (1100, 46)])
def test_a_norm_that_is_fused_into_a_product(any_device, depth, columns):
    def layer(x):
        return ops.rms_norm(x) @ x.graph.constant(random(depth, columns))

    assert kernels(check(any_device, layer, random(1, depth))) == ["vector_product"]
