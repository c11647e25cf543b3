"""Uses, for the recorder, kernels that the tests in tests/kernels do not reach."""

from pathlib import Path

import numpy as np
import pytest

import anygpu

PYTORCH_KERNELS = sorted(Path(anygpu.__file__).parent.glob("torch/lowerings/*.slang"))


def run(device, graph, result):
    arrays = {name: np.zeros(x.shape, x.dtype) for name, x in graph.inputs.items()}
    device.compile(graph, {"y": result}).run(arrays)


def test_whole_float64(device):
    graph = anygpu.Graph()
    x = graph.input("x", (5,), "float64")
    run(device, graph, anygpu.ops.floor(x) * anygpu.ops.rint(x))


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
