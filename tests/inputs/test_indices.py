"""Indices and lengths that are out of range, in each operator that takes them from data."""

import numpy as np
import pytest
from onnx import numpy_helper

import anygpu
from tests.inputs.models import parse
from tests.onnx.cases import Case, Fixed, normal


class Row:
    """A node whose input `at` is fine, until its last element becomes `beyond` or `below`."""

    def __init__(self, at, beyond, below, *case, **attributes):
        self.case, self.name, self.bad = Case(*case, **attributes), f"x{at}", [beyond, below]

    def build(self):
        model, feeds = self.case.build()
        model.graph.node[0].name = "culprit"
        return model, feeds

    def spoilt(self, feeds):
        good = feeds[self.name]
        extremes = [1e30, -1e30] if good.dtype.kind == "f" else [2**31 - 1, -(2**31)]
        # These would be the good index, if only 32 of their bits were read.
        wrapping = [int(good.flat[-1]) + x for x in (2**32, -(2**32))] + [2**63 - 1, -(2**63)]
        for number in self.bad + extremes + wrapping * (good.dtype == np.int64):
            (bad := good.copy()).flat[-1] = number
            yield {**feeds, self.name: bad}


def ints(*items, dtype=np.int64):
    return np.array(items, dtype)


X, IMAGES, HEADS = normal(4, 3), normal(2, 1, 4, 4), normal(2, 1, 2, 8)
BOXES, TURNS, STEPS = np.float32([[0, 0, 2, 2]] * 2), Fixed(normal(5, 4)), normal(3, 2, 2)
TOKENS, GAIN = ints([0, 1], dtype=np.int32), Fixed(normal(3))
ROWS = [
    Row(1, 4, -5, "Gather", X, ints(0, 1)),
    Row(1, 4, -5, "Gather", Fixed(X), ints(0, 1, dtype=np.int32)),
    Row(1, 3, -4, "GatherElements", X, ints([0], [1]), axis=1),
    Row(1, 3, -4, "GatherND", X, ints([0, 1], [1, 1])),
    Row(1, 3, -4, "GatherND", X, ints([0], [1], [2], [0]), batch_dims=1),
    Row(1, 4, -5, "ScatterElements", X, ints([0, 1, 2]), normal(1, 3)),
    Row(1, 3, -4, "ScatterND", X, ints([0, 1], [1, 1]), normal(2), reduction="add"),
    Row(2, 4, -1, "TensorScatter", normal(2, 4, 3), normal(2, 1, 3), ints(0, 1), opset=24),
    Row(1, 5, -1, "ReverseSequence", X, ints(1, 2, 3)),
    Row(1, 16, -1, "MaxUnpool", normal(1, 1, 2, 2), ints([[[0, 2], [8, 10]]])[0][None],
        kernel_shape=[2, 2], strides=[2, 2]),
    Row(2, 2, -1, "RoiAlign", IMAGES, BOXES, ints(0, 1), sampling_ratio=1),
    Row(3, 5, -1, "RotaryEmbedding", HEADS, TURNS, TURNS, ints([0, 1], [2, 3]), opset=23),
    Row(6, 3, -1, "Attention", HEADS, HEADS, HEADS, None, None, None, ints(2, 1), opset=24),
    Row(4, 4, -1, "GRU", STEPS, Fixed(normal(1, 6, 2)), Fixed(normal(1, 6, 2)), None,
        ints(3, 2, dtype=np.int32), hidden_size=2),
    Row(1, 3, -1, "NegativeLogLikelihoodLoss", X, ints(0, 1, 2, 0)),
    Row(1, 3, -1, "SoftmaxCrossEntropyLoss", X, ints(0, 1, 2, 0), ignore_index=-100),
    Row(1, 3, -4, "ai.onnx.ml.ArrayFeatureExtractor", X, ints(0, 1)),
    Row(0, 4, -1, "com.microsoft.EmbedLayerNormalization", TOKENS, None, Fixed(X), Fixed(X), None,
        GAIN, GAIN, outputs=2),
    Row(1, 5, -1, "com.microsoft.RotaryEmbedding", HEADS, ints([0, 1], [2, 3]), TURNS, TURNS),
    Row(5, 5, -2, "com.microsoft.GroupQueryAttention", *[normal(2, 1, 8)] * 3,
        *[normal(2, 1, 4, 8)] * 2, ints(2, 1, dtype=np.int32), Fixed(np.int32(3)),
        num_heads=1, kv_num_heads=1, outputs=3),
]  # fmt: skip


@pytest.mark.parametrize("row", ROWS, ids=[row.case.op for row in ROWS])
def test_a_bad_index_names_its_node_and_leaves_the_session_usable(row, where):
    model, feeds = row.build()
    session = anygpu.Session(model, where, fallback=where == "cpu")
    before = session.run(feeds)
    for spoilt in row.spoilt(feeds):
        with pytest.raises(anygpu.InputError, match="'culprit'"):
            session.run(spoilt)
    np.testing.assert_equal(session.run(feeds), before)


@pytest.mark.parametrize("constant_data", [False, True])
@pytest.mark.parametrize("indices", [[4], [0, 4], [2**32], [0, 2**32 + 1], [-5], [-(2**63)]])
def test_a_bad_index_among_the_weights(where, indices, constant_data):
    model, feeds = Row(1, 0, 0, "Gather", Fixed(X) if constant_data else X, indices).build()
    with pytest.raises(anygpu.InputError, match="'culprit'"):
        anygpu.Session(model, where).run(feeds)


@pytest.mark.parametrize(
    "tail",
    [
        "y = MatMul(rows, w)",
        "y = Softmax(rows)",
        "y = ReduceSum(rows)",
        "a = Relu(rows) y = Concat <axis = 0> (a, w)",
        "a = Shape(rows) [culprit] n = Gather(a, i) y = ConstantOfShape(n)",
    ],
)
def test_a_bad_index_in_a_node_that_is_fused(device, tail):
    nodes = f"[culprit] rows = Gather(w, i) {tail}"
    model = parse(f"g (int32[n] i) => (float[?, ?] y) {{ {nodes} }}")
    model.graph.initializer.append(numpy_helper.from_array(normal(16, 16), "w"))
    session = anygpu.Session(model, device, fallback=False)
    good = session.run({"i": [0, 1]})["y"]
    with pytest.raises(anygpu.InputError, match=r"'culprit'.*out of range"):
        session.run({"i": [0, 16]})
    np.testing.assert_array_equal(session.run({"i": [0, 1]})["y"], good)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint32", "uint64"])
def test_indices_of_narrow_and_unsigned_types(device, dtype):
    graph = anygpu.Graph()
    table, indices = graph.input("table", ["n"]), graph.input("i", [2], dtype)
    program = device.compile(graph, {"y": anygpu.ops.gather(table, indices)})
    long, ends = np.arange(70_000, dtype=np.float32), np.iinfo(dtype)
    good = np.array([max(ends.min, -100), min(ends.max, 69_999)], dtype)
    np.testing.assert_array_equal(program(table=long, i=good)["y"], long[good.astype(np.int64)])
    with pytest.raises(anygpu.InputError, match="out of range"):
        program(table=long[:100], i=np.array([0, ends.max], dtype))


def test_a_bad_scatter_writes_nothing_outside_its_tensor(any_device):
    graph = anygpu.Graph()
    x, indices = graph.input("x", [8]), graph.input("i", [4], "int32")
    y = anygpu.ops.scatter_elements(x, indices, graph.constant(np.float32([9] * 4)))
    program = any_device.compile(graph, {"y": y})
    whole = any_device.tensor(np.ones(72, np.float32))
    feeds = {"x": np.zeros(8, np.float32), "i": np.int32([-9, 8, 20, -30])}
    with pytest.raises(anygpu.InputError, match="out of range"):
        program.run(feeds, {"y": whole.view([8], offset=32)})
    np.testing.assert_array_equal(np.delete(whole.numpy(), np.s_[32:40]), 1)
