"""Runs a graph on a device and compares it with the NumPy definitions."""

import numpy as np

import anygpu
from anygpu.ir import dtypes

_TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 4e-3, "bfloat16": 2e-2}


def random(*shape, dtype="float32", seed=None):
    generator = np.random.default_rng(shape if seed is None else seed)
    if np.dtype(dtype) in dtypes.FLOATS:
        return generator.standard_normal(shape).astype(dtype)
    return generator.integers(0 if np.dtype(dtype).kind in "ub" else -9, 10, shape).astype(dtype)


def assert_close(result, expected, tolerance=None):
    """Every element, relative to its own size or to the typical one. Integers are exact."""
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    if expected.dtype not in dtypes.FLOATS:
        np.testing.assert_array_equal(result, expected)
        return
    tolerance = tolerance or _TOLERANCES[expected.dtype.name]
    result, expected = result.astype(np.float64), expected.astype(np.float64)
    finite = np.abs(expected[np.isfinite(expected)])
    typical = np.median(finite[finite > 0]) if finite.any() else 0
    np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance * typical)


def build(function, arrays, symbolic=()):
    """A graph of `function`. The axes in `symbolic` are named, alike where their sizes are."""
    graph = anygpu.Graph()
    inputs = []
    for number, array in enumerate(arrays):
        named = {axis % array.ndim for axis in symbolic if -array.ndim <= axis < array.ndim}
        shape = [f"n{n}" if axis in named and n != 1 else n for axis, n in enumerate(array.shape)]
        inputs.append(graph.input(f"x{number}", shape, array.dtype))
    results = function(*inputs)
    results = results if isinstance(results, tuple | list) else [results]
    return graph, {f"y{number}": result for number, result in enumerate(results)}


def check(device, function, *arrays, symbolic=(), tolerance=None, **options):
    """Returns the dispatches that computed `function(*arrays)` on the device."""
    graph, outputs = build(function, arrays, symbolic)
    inputs = dict(zip(graph.inputs, arrays, strict=True))
    expected = anygpu.Device("cpu").compile(graph, outputs).run(inputs)
    outcome = device.compile(graph, outputs, **options).execute(inputs, {}, (), {})
    for name, right in expected.items():
        assert_close(outcome.outputs[name], right, tolerance)
    return outcome.dispatches


def kernels(dispatches):
    return [dispatch.kernel.split()[0] for dispatch in dispatches]
