"""Weights of unusual types and sizes."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import anygpu
from tests.checking import assert_close, random


def model_of(nodes, inputs, weights):
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "g", inputs, [output], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


@pytest.mark.parametrize(("dtype", "low"), [(ml_dtypes.int4, -8), (ml_dtypes.uint4, 0)])
def test_four_bit_weights_are_dequantised_as_they_are_loaded(device, dtype, low):
    generator = np.random.default_rng(0)
    codes, zeros = (generator.integers(low, low + 16, (rows, 37)) for rows in (96, 3))
    scales, x = random(3, 37), random(5, 96)
    arrays = {"codes": codes.astype(dtype), "scales": scales, "zeros": zeros.astype(dtype)}
    nodes = [
        helper.make_node("DequantizeLinear", list(arrays), ["w"], axis=0, block_size=32),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
    ]
    model = model_of(
        nodes,
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 96])],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    session = anygpu.Session(model, device, fallback=False)
    weights = (codes - zeros.repeat(32, 0)) * scales.repeat(32, 0)
    assert_close(session.run({"x": x})["y"], (x @ weights).astype(np.float32))
    (dispatch,) = session.report().dispatches
    assert dispatch.nodes == ("DequantizeLinear_0", "MatMul_1")


@pytest.mark.slow
def test_a_model_of_over_two_gigabytes(device, tmp_path):
    rows, columns, count = 1 << 17, 1 << 10, 5
    size, tables = rows * columns * 4, []
    with (tmp_path / "weights").open("wb") as file:
        for number in range(count):
            file.seek((number + 1) * size - columns * 4)
            file.write(np.full(columns, 10**number, np.float32).tobytes())  # its last row
            table = TensorProto(
                name=f"t{number}", data_type=TensorProto.FLOAT, dims=[rows, columns]
            )
            table.data_location = TensorProto.EXTERNAL
            for key, value in (
                ("location", "weights"),
                ("offset", number * size),
                ("length", size),
            ):
                table.external_data.add(key=key, value=str(value))
            tables.append(table)
    nodes = [helper.make_node("Gather", [f"t{n}", "i"], [f"r{n}"]) for n in range(count)]
    nodes.append(helper.make_node("Sum", [f"r{n}" for n in range(count)], ["y"]))
    inputs = [helper.make_tensor_value_info("i", TensorProto.INT32, [2])]
    onnx.save(model_of(nodes, inputs, tables), tmp_path / "large.onnx")

    session = anygpu.Session(tmp_path / "large.onnx", device, fallback=False)
    result = session.run({"i": [0, -1]})["y"]
    assert_close(result, np.repeat(np.float32([[0], [11111]]), columns, 1))
