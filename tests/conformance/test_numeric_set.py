"""Every case of the numeric set on the device, with no fallback and ONNX's own tolerances."""

import numpy as np
import onnxruntime
import pytest

from anygpu import UnsupportedError
from tests.checking import assert_close
from tests.conformance.suite import cases, remaining

LISTED = [name for name in remaining() if name in cases()]


@pytest.mark.parametrize("name", [name for name in cases() if name not in remaining()])
def test_passes(name, device):
    case = cases()[name]
    case.compare(case.run(device), case.expected)


def on_onnxruntime(case):
    model = case.model.SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    names = [x.name for x in session.get_inputs()]
    return session.run(None, dict(zip(names, case.inputs, strict=True)))


@pytest.mark.parametrize("name", LISTED)
def test_remains_for_its_reason(name, device):
    case, kind = cases()[name], remaining()[name].kind
    if kind == "refused":
        with pytest.raises(UnsupportedError):
            case.run(device)
        return

    results = case.run(device)
    assert [(x.dtype, x.shape) for x in results] == [(x.dtype, x.shape) for x in case.expected]
    if kind == "disputed":
        case.compare(results, on_onnxruntime(case))
    elif kind == "rounded":
        for result, expected in zip(results, case.expected, strict=True):
            assert_close(result, expected)
        if device.info.kind != "software":  # another order of summing may happen to match
            return
    else:
        assert kind == "random"
        assert all(np.isfinite(x).all() for x in results)

    try:
        case.compare(results, case.expected)
    except AssertionError:
        return
    pytest.fail(f"{name} passes, so take it out of remaining.toml")


def test_at_least_97_percent_pass():
    assert len(LISTED) <= 0.03 * len(cases())
