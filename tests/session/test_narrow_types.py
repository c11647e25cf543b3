"""Types that NumPy lacks keep their values on their way through ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import anygpu

pytestmark = pytest.mark.filterwarnings("ignore::anygpu.FallbackWarning")

TYPES = {
    "bfloat16": ml_dtypes.bfloat16,
    "float8e4m3fn": ml_dtypes.float8_e4m3fn,
    "float8e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "float8e5m2": ml_dtypes.float8_e5m2,
    "int4": ml_dtypes.int4,
    "uint4": ml_dtypes.uint4,
}


@pytest.fixture(params=["whole", "by node"])
def session_of(request, device):
    def make(text):
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')
        return anygpu.Session(model, "cpu" if request.param == "whole" else device)

    return make


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("shape", [(), (0,), (5, 3)])
def test_inputs_and_outputs(session_of, name, shape):
    number = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(TYPES[name]))
    axes = f"[{','.join('mn'[: len(shape)])}]" if shape else ""
    widen = session_of(f"({name}{axes} x) => (float{axes} y) {{ y = Cast<to=1>(x) }}")
    narrow = session_of(f"(float{axes} x) => ({name}{axes} y) {{ y = Cast<to={number}>(x) }}")
    wide = np.asfortranarray(np.arange(1, np.prod(shape) + 1) % 8, np.float32).reshape(
        shape, order="F"
    )
    small = wide.astype(TYPES[name])
    np.testing.assert_array_equal(widen.run({"x": small})["y"], wide, strict=True)
    result = narrow.run({"x": wide})["y"]
    assert result.dtype == small.dtype and result.flags.writeable
    np.testing.assert_array_equal(result.astype(np.float32), wide, strict=True)


@pytest.mark.parametrize("name", [name for name in TYPES if name != "bfloat16"])
def test_values_between_two_nodes(session_of, name):
    number = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(TYPES[name]))
    session = session_of(
        f"""(float[n] x, {name} zero) => (float[n] y, {name}[n] q) <float scale = {{0.5}}> {{
            q = QuantizeLinear<output_dtype={number}>(x, scale, zero)
            y = DequantizeLinear(q, scale)
        }}"""
    )
    x = np.array([0, 0.5, 1, 2.5, 3], np.float32)
    outputs = session.run({"x": x, "zero": np.zeros((), TYPES[name])})
    np.testing.assert_array_equal(outputs["y"], x, strict=True)
    np.testing.assert_array_equal(outputs["q"].astype(np.float32), 2 * x)


@pytest.mark.parametrize(
    ("inputs", "outputs", "node", "feeds", "expected"),
    [
        (", string[n] s", "float[n] t", "Cast<to=1>(s)", {"s": np.array(["3"], object)}, [3]),
        (", seq(float[n]) s", "int64 t", "SequenceLength(s)", {"s": [np.ones(1, "f")] * 3}, 3),
        ("", "seq(float[n]) t", "SequenceConstruct(x)", {}, [[2]]),
    ],
)
def test_an_output_beside_strings_and_sequences(session_of, inputs, outputs, node, feeds, expected):
    session = session_of(
        f"(float[n] x{inputs}) => (bfloat16[n] y, {outputs}) {{ y = Cast<to=16>(x) t = {node} }}"
    )
    results = session.run({"x": np.full(1, 2, np.float32), **feeds})
    np.testing.assert_array_equal(results["y"], np.full(1, 2, ml_dtypes.bfloat16), strict=True)
    np.testing.assert_array_equal(results["t"], expected)
