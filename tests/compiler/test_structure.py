"""Like layers are lowered once, and each still has its own tensors, numbers and name."""

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.kernels.codegen.builder import Builder
from tests.checking import check, random


def test_more_layers_generate_no_more_source(device, monkeypatch):
    generated, launch = [], Builder.launch
    monkeypatch.setattr(Builder, "launch", lambda *a, **k: generated.append(0) or launch(*a, **k))

    def count(layers):
        def network(x):
            for seed in range(layers):
                x = ops.layer_norm(x + ops.gelu(x @ x.graph.constant(random(24, 24, seed=seed))))
            return x

        generated.clear()
        assert len(check(device, network, random(9, 24))) == 2 * layers
        return len(generated)

    count(3)  # the device's own tests come first
    assert count(12) == count(3)


def test_layers_that_differ_only_in_a_number(device):
    def function(*xs):
        scaled = [ops.softmax(x * factor) for x, factor in zip(xs, (2, 3), strict=False)]
        padded = [ops.pad(x, [(1, 0)], zero) for x, zero in zip(xs, (0.0, -0.0), strict=False)]
        return [*scaled, *(ops.reduce_max(ops.bitcast(x, "uint32"), -1) for x in padded)]

    check(device, function, np.abs(random(5, 7)), np.abs(random(5, 7, seed=1)))


def test_like_kernels_at_one_level_have_their_own_scratch(device):
    rows = [random(2, 3000, dtype="int32", seed=seed) for seed in range(3)]
    check(device, lambda *xs: [ops.argsort(x) for x in xs], *rows)


@pytest.mark.parametrize("wrong", [0, 1, 2])
def test_a_failed_check_names_its_own_node(device, wrong):
    graph, outputs = anygpu.Graph(), {}
    for number in range(3):
        with graph.origin([f"lookup{number}"]):
            table = graph.constant(random(40, 8, seed=number))
            rows = ops.gather(table, graph.input(f"i{number}", (6,), "int32"))
            outputs[f"y{number}"] = ops.softmax(rows)
    indices = {f"i{n}": np.full(6, 40 if n == wrong else 0, np.int32) for n in range(3)}
    with pytest.raises(anygpu.InputError, match=f"lookup{wrong}"):
        device.compile(graph, outputs).run(indices)
