"""What it means for a model on the GPU to match ONNX Runtime's CPU provider."""

import numpy as np
import onnxruntime

import anygpu
from tests import tested

TOLERANCES = {"model": 1e-3, "fp16": 2e-2}
PRECISIONS = tuple(TOLERANCES)


def on_cpu(model):
    """A function from a feed to the outputs by name."""
    # Unoptimised, so that the reference follows the file's own nodes.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(names, feed), strict=True))


def on_gpu(path, precision="model"):
    return anygpu.Session(path, device=tested.name(), fallback=False, precision=precision).run


def reference_outputs(path, feeds):
    return list(map(on_cpu(path), feeds))


def compared_outputs(path, feeds, precision):
    """Run every feed on one session, and yield (label, actual, expected) for each output."""
    run = on_gpu(path, precision)
    for feed, references in zip(feeds, reference_outputs(path, feeds), strict=True):
        outputs = run(feed)
        assert list(outputs) == list(references)
        for name, expected in references.items():
            actual = outputs[name]
            label = f"{name} for inputs of {[array.shape for array in feed.values()]}"
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
            yield label, actual, expected


def relative_error(actual, expected):
    expected = expected.astype(np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_near(actual, expected, label, precision="model"):
    error = relative_error(actual, expected)
    assert error < TOLERANCES[precision], f"{label}: relative error {error:.2e}"


def assert_matches(path, feeds, precision):
    for label, actual, expected in compared_outputs(path, feeds, precision):
        assert_near(actual, expected, label, precision)
