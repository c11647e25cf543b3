"""Uses, for the recorder, kernels that the tests in tests/kernels do not reach."""

from pathlib import Path

import numpy as np
import pytest

import anygpu
from anygpu.kernels.peak import peak
from anygpu.ops import resampling

PYTORCH_KERNELS = sorted(Path(anygpu.__file__).parent.glob("torch/lowerings/*.slang"))


def run(device, graph, result):
    arrays = {name: np.zeros(x.shape, x.dtype) for name, x in graph.inputs.items()}
    device.compile(graph, {"y": result}).run(arrays)


@pytest.mark.parametrize("axis", [1, 2])
def test_resampling(device, axis):
    graph = anygpu.Graph()
    x, first = graph.input("x", (2, 9, 11, 3), "float32"), graph.input("first", (2, 5), "int32")
    weights = graph.input("weights", (2, 5, 4), "float32")
    run(device, graph, resampling.resample(x, first, weights, axis))


def test_random_numbers(device):
    graph = anygpu.Graph()
    run(device, graph, anygpu.ops.random_normal(graph.input("key", (2,), "uint32"), (5, 7)))


def test_whole_float64(device):
    graph = anygpu.Graph()
    x = graph.input("x", (5,), "float64")
    run(device, graph, anygpu.ops.floor(x) * anygpu.ops.rint(x))


def test_peak(device):
    graph = anygpu.Graph()
    result = peak.calculate(graph.input("seed", (1,), "float32"), 2, 1, None)
    run(device, graph, result)


@pytest.mark.parametrize("path", PYTORCH_KERNELS, ids=lambda path: path.stem)
def test_pytorch(device, path):
    graph, kernel = anygpu.Graph(), anygpu.Kernel(path)
    source = kernel._source
    (result,) = kernel(
        *(graph.input(x.name, (4,), x.dtype) for x in source.inputs),
        outputs=[((4,), x.dtype) for x in source.outputs],
        groups=[1],
        parameters=dict.fromkeys(source.parameters, 1),
    )
    run(device, graph, result)
