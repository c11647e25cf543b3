"""Small models, as ONNX's text, which the tests export together."""

import numpy as np
import onnx
from onnx import numpy_helper

TEXTS = {
    "layer": """(float[n, 24] x) => (float[n, 40] y, int64[n] best) {
        product = MatMul(x, w)
        y = Relu(product)
        best = ArgMax<axis = 1, keepdims = 0>(product) }""",
    "lookup": "(int64[n] i) => (float[n, 40] y) { y = Gather(w, i) }",
    "large": """(float[n, 24] x) => (float[n, 24] y) {
        wide = MatMul(x, w)
        back = Transpose(w)
        y = MatMul(wide, back) }""",
    "total": """(float[n] x, float[n] before) => (float[n] twice, float[n] after) {
        after = Add(x, before)
        twice = Add(after, after) }""",
    "branch": """(float[n] x) => (float[m] y) {
        zero = Constant<value = float {0}>()
        sum = ReduceSum<keepdims = 0>(x)
        is_positive = Greater(sum, zero)
        y = If(is_positive) <
            then_branch = twice () => (float[k] a) { a = Concat<axis = 0>(x, x) },
            else_branch = chosen () => (float[k] b) {
                keeps = Greater(x, zero)
                b = Compress(x, keeps) }> }""",
    "growing": """(float[n] x, int64 count) => (float[m] all, float[k] sums) {
        yes = Constant<value = bool {1}>()
        limit = Constant<value = float {100}>()
        all, sums = Loop(count, yes, x) <body = step (int64 i, bool going, float[k] so_far)
            => (bool again, float[k] longer, float sum) {
                number = Cast<to = 1>(i)
                shifted = Add(x, number)
                longer = Concat<axis = 0>(so_far, shifted)
                sum = ReduceSum<keepdims = 0>(longer)
                again = Less(sum, limit) }> }""",
    "scanning": """(float[2, n, 3] x, float[2, 3] start) => (float[2, 3] last, float[2, 3, n] y) {
        last, y = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
            body = step (float[2, 3] held, float[2, 3] part) => (float[2, 3] new, float[2, 3] out) {
                sum = Add(held, part)
                new = Tanh(sum)
                out = Mul(new, part) }> }""",
    "scaled": """(float[n] x) => (float[m] y) {
        shape = Shape(x)
        real = Cast<to = 1>(shape)
        share = Constant<value = float {0.3}>()
        part = Mul(real, share)
        up = Ceil(part)
        end = Cast<to = 7>(up)
        start = Constant<value = int64[1] {0}>()
        y = Slice(x, start, end) }""",
}
WEIGHTS = np.random.default_rng(0).standard_normal((24, 40)).astype(np.float32)


def saved(folder, name, text=None, weights=WEIGHTS):
    text = text or TEXTS[name]
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> g {text}')
    if any("w" in node.input for node in model.graph.node):
        model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    onnx.save(model, path := folder / f"{name}.onnx")
    return path


def numbers(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


CONTROL_FLOW = {
    "branch": [{"x": np.array(x, np.float32)} for x in ([1, 2, 3], [-9, 1, -2, 3], [-1], [5])],
    "growing": [
        {"x": np.full(n, level, np.float32), "count": np.array(count)}
        for n, level, count in [(3, 0, 4), (1, 1, 1), (5, 4, 50), (2, -500, 70), (2, 1, 0)]
    ],
    "scanning": [{"x": numbers(2, n, 3), "start": numbers(2, 3)} for n in (5, 1, 40)],
    "scaled": [{"x": numbers(n)} for n in (1, 10, 11, 300)],
}
