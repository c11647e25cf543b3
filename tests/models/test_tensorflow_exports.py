"""Graphs in the form that tf2onnx gives Keras layers, against ONNX Runtime."""

from onnx import TensorProto, helper

from tests.onnx.cases import Case, build, normal, open_session


def node(op, inputs, **attributes):
    """As in TensorFlow, a value is named after its node and its place among the outputs."""
    name = attributes.pop("name")
    return helper.make_node(op, inputs, [f"{name}:0"], name, **attributes)


def check(device, nodes, weights, shape, sizes):
    """Returns the last report. Each unknown size has a name of its own, also where two agree."""
    model, _ = build(nodes, weights, nodes[-1].output, opset=15)
    model.graph.input.append(helper.make_tensor_value_info("input:0", TensorProto.FLOAT, shape))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    session = open_session(model, device)
    for size in sizes:
        Case("").compare(session, model, {"input:0": normal(*size)})
    return session.report()


def test_transposes_around_convolutions_cost_nothing(device):
    first, last = {"perm": [0, 3, 1, 2]}, {"perm": [0, 2, 3, 1]}
    nodes = [
        node("Transpose", ["input:0"], name="conv/BiasAdd__6", **first),
        node("Conv", ["conv/BiasAdd__6:0", "w:0", "b:0"], name="conv/BiasAdd", pads=[0, 0, 1, 1]),
        node("Transpose", ["conv/BiasAdd:0"], name="conv/BiasAdd__7", **last),
        node("Relu", ["conv/BiasAdd__7:0"], name="conv/Relu"),
        node("Transpose", ["conv/Relu:0"], name="pool__8", **first),
        node("MaxPool", ["pool__8:0"], name="pool", kernel_shape=[2, 2], auto_pad="SAME_UPPER"),
        node("Transpose", ["pool:0"], name="Identity", **last),
    ]
    weights = {"w:0": normal(8, 4, 3, 3).tolist(), "b:0": normal(8).tolist()}
    shape = ["unk__1", "unk__2", "unk__3", 4]
    report = check(device, nodes, weights, shape, [(2, 9, 9, 4), (3, 7, 12, 4)])
    assert len(report.dispatches) == 2


def test_lstm_and_dense(device):
    nodes = [
        node("Transpose", ["input:0"], name="lstm/transpose", perm=[1, 0, 2]),
        node("Shape", ["input:0"], name="lstm/Shape"),
        node("Cast", ["lstm/Shape:0"], name="lstm/Shape__9", to=TensorProto.INT32),
        node("Slice", ["lstm/Shape__9:0", "zero", "one"], name="lstm/strided_slice"),
        node("Cast", ["lstm/strided_slice:0"], name="lstm/zeros__10", to=TensorProto.INT64),
        node("Concat", ["one", "lstm/zeros__10:0", "units"], name="lstm/packed", axis=0),
        node("Expand", ["fill", "lstm/packed:0"], name="lstm/zeros"),
        node(
            "LSTM",
            ["lstm/transpose:0", "W0", "R0", "B0", "", "lstm/zeros:0", "lstm/zeros:0"],
            name="LSTM__11",
            hidden_size=6,
            activations=["Sigmoid", "Tanh", "Tanh"],
        ),
        node("Slice", ["LSTM__11:0", "last", "end", "zero"], name="lstm/strided_slice_2"),
        node("Squeeze", ["lstm/strided_slice_2:0", "leading"], name="Squeeze__12"),
        node("MatMul", ["Squeeze__12:0", "dense/kernel:0"], name="dense/MatMul"),
        node("Softmax", ["dense/MatMul:0"], name="Identity"),
    ]
    shapes = {"W0": (1, 24, 5), "R0": (1, 24, 6), "B0": (1, 48), "dense/kernel:0": (6, 3)}
    weights = {name: normal(*shape).tolist() for name, shape in shapes.items()}
    weights |= {"zero": [0], "one": [1], "units": [6], "last": [-1], "end": [2**31 - 1]}
    weights |= {"fill": 0.0, "leading": [0, 1]}
    report = check(device, nodes, weights, ["unk__1", "unk__2", 5], [(3, 3, 5), (2, 20, 5)])
    assert len(report.dispatches) < 10
