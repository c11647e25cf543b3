"""Only the part of a value that a slice keeps is computed."""

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.compiler.passes.prune import prune
from anygpu.ir.graph import Kind, walk
from anygpu.ops.heads import merge_heads, split_heads
from tests.checking import assert_close, build, check, random


def layer(x):
    def project(x, seed):
        return x @ x.graph.constant(random(8, 8, seed=seed) / 3) + x.graph.constant(random(8))

    q, k, v = (split_heads(project(x, seed), 2) for seed in range(3))
    x = ops.layer_norm(x + merge_heads(ops.attention(q, k, v, causal=True)))
    return x + project(ops.relu(project(x, 4)), 5)


def kernel_sizes(function, x):
    _, outputs = build(function, [x])
    return sorted(v.size for v in walk(prune(list(outputs.values()))) if v.op.kind is Kind.KERNEL)


@pytest.mark.parametrize("symbolic", [(), (0, 1)])
@pytest.mark.parametrize("tokens", [0, -1, slice(1, 3)])
def test_the_tokens_that_are_kept_come_out_right(device, tokens, symbolic):
    check(device, lambda x: layer(x)[:, tokens], random(3, 5, 8), symbolic=symbolic)


def test_only_keys_and_values_are_computed_for_every_token():
    assert kernel_sizes(lambda x: layer(x)[:, 0], random(3, 5, 8)) == [24] * 5 + [120] * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (layer(x)[:, 0], layer(x)[:, 1]),
        lambda x: ops.softmax(x @ x.graph.constant(random(8, 8)), 1)[:, 0],
        lambda x: ops.reshape(ops.softmax(x), (5, 3, 8))[:, 0],
    ],
    ids=["two slices", "across the axis", "through a reshape"],
)
def test_slices_that_cannot_move_far(device, function):
    check(device, function, random(3, 5, 8))


@pytest.mark.parametrize("names", [("b", "other", 8), ("other", "t", 8), ("b", "t", "other")])
@pytest.mark.parametrize("part", [np.s_[:, 0], np.s_[1:], np.s_[..., 2:5]])
def test_operands_that_name_one_size_differently(device, names, part):
    graph = anygpu.Graph()
    x, y = graph.input("x", ("b", "t", 8)), graph.input("y", names)
    program = device.compile(graph, {"z": (ops.relu(x @ graph.constant(random(8, 8))) + y)[part]})
    x, y = random(3, 5, 8), random(3, 5, 8, seed=1)
    assert_close(program(x=x, y=y)["z"], (np.maximum(x @ random(8, 8), 0) + y)[part])
