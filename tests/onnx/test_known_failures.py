"""Kinds of fault that users have met in other GPU runtimes."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from tests.onnx.cases import Case, Fixed, build, each, normal, run


def test_float16_does_not_overflow_inside_an_operator(device):
    (y,) = Case("LpPool", np.full((1, 1, 5, 5), 60, "float16"), kernel_shape=[5, 5]).run(device)
    assert y.item() == 300


def test_float16_does_not_overflow_between_nodes(device):
    nodes = [
        make_node("ReduceMean", ["x"], ["mean"], axes=[-1]),
        make_node("Sub", ["x", "mean"], ["centred"]),
        make_node("Pow", ["centred", "two"], ["squares"]),
        make_node("ReduceMean", ["squares"], ["variance"], axes=[-1]),
        make_node("Add", ["variance", "epsilon"], ["safe"]),
        make_node("Sqrt", ["safe"], ["deviation"]),
        make_node("Div", ["centred", "deviation"], ["y"]),
    ]
    x = (normal(1, 4, 768) * 800).astype("float16")
    inputs = {"x": x, "two": np.float16(2), "epsilon": np.float16(1e-5)}
    (y,) = run(*build(nodes, inputs, ["y"], opset=13), device)
    np.testing.assert_allclose(y.astype("float32").var(-1), 1, atol=1e-2)


@pytest.mark.parametrize(
    ("op", "limits"),
    [
        ("Tanh", [-1, 1]),
        ("Sigmoid", [0, 1]),
        ("Softplus", [0, 1000]),
        ("Gelu", [0, 1000]),
        ("Softmax", [0, 1]),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_functions_saturate(op, limits, dtype, device):
    (y,) = Case(op, np.array([-1000, 1000], dtype)).run(device)
    np.testing.assert_allclose(y, limits, rtol=1e-6, atol=1e-30)


HALF = {"dtype": "float16"}


@each(
    # Positions past 2,048, which float16 cannot count.
    Case(
        "ConvTranspose",
        normal(1, 4, 1500, **HALF),
        Fixed(normal(4, 2, 4, **HALF)),
        strides=[2],
        atol=1e-2,
    ),
    Case(
        "Resize",
        normal(1, 1, 3000, **HALF),
        None,
        [1, 1, 1.5],
        nearest_mode="floor",
        coordinate_transformation_mode="asymmetric",
    ),
    # The odd pad goes at the end.
    Case(
        "Conv", normal(1, 3, 8, 8), Fixed(normal(2, 3, 3, 3)), auto_pad="SAME_UPPER", strides=[2, 2]
    ),
    # More groups than one axis of a dispatch may have.
    Case("Conv", normal(1, 4, 1536, 1536), Fixed(normal(3, 4, 3, 3)), pads=[1, 1, 1, 1]),
    # More inputs than a kernel may bind.
    Case("Concat", *(normal(2, 1 + i % 3, seed=i) for i in range(32)), axis=1),
    Case("MatMul", normal(2, 1, 3, 4, 5), normal(1, 2, 3, 5, 6)),
    Case("Concat", normal(1, 8, 0, 64), normal(1, 8, 5, 64), axis=2),
)
def test_limits(case, device):
    case.check(device)


def test_int64_keeps_its_sign(device):
    nodes = [
        make_node("Cast", ["narrow"], ["wide"], to=TensorProto.INT64),
        make_node("Reshape", ["x", "wide"], ["y"]),
    ]
    inputs = {"x": normal(2, 3), "narrow": np.array([-1], "int32")}
    wide, y = run(*build(nodes, inputs, ["wide", "y"]), device)
    assert (wide.tolist(), y.shape) == ([-1], (6,))


def test_casts_are_not_merged(device):
    nodes = [
        make_node("Cast", ["x"], ["whole"], to=TensorProto.INT32),
        make_node("Cast", ["whole"], ["y"], to=TensorProto.BOOL),
    ]
    (y,) = run(*build(nodes, {"x": np.array([-0.2, 0, 0.2], "float32")}, ["y"]), device)
    assert not y.any()


@pytest.mark.parametrize("order", [["left", "right"], ["right", "left"]])
def test_a_shared_value_outlives_its_first_reader(order, device):
    nodes = [
        make_node("MatMul", ["x", "x"], ["shared"]),
        make_node("MatMul", ["shared", "x"], ["left"]),
        make_node("MatMul", ["shared", "shared"], ["right"]),
    ]
    x = normal(8, 8) / 3
    expected = {"left": x @ x @ x, "right": x @ x @ x @ x}
    for name, y in zip(order, run(*build(nodes, {"x": x}, order), device), strict=True):
        np.testing.assert_allclose(y, expected[name], atol=1e-5)
