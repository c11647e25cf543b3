"""If, Loop, Scan, and shapes that are read back, against ONNX Runtime."""

import numpy as np
import onnx.parser
import pytest

import anygpu
from tests.onnx.cases import Case, normal, open_session

TRUE, FALSE = np.array(True), np.array(False)


def parse(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')


def check(device, text, *runs, opset=21):
    """One session takes every run in turn. Returns the shaders that it has after each."""
    model = parse(text, opset)
    session, compilations = open_session(model, device), []
    for arrays in runs:
        feeds = {x.name: np.asarray(a) for x, a in zip(session.inputs, arrays, strict=True)}
        Case("").compare(session, model, feeds)
        compilations.append(session.report().compilations)
    return compilations


def test_nested_branches_on_computed_conditions(device):
    text = """g (float[n, 3] x, bool inner) => (float[?, ?] y, float[?, ?] z) {
        zero = Constant <value_float = 0.0> ()
        total = ReduceSum <keepdims = 0> (x)
        positive = Greater(total, zero)
        doubled = Add(x, x)
        chosen, z = If(positive) <
            then_branch = a () => (float[?, ?] p, float[?, ?] q) {
                p = If(inner) <
                    then_branch = c () => (float[?, ?] r) { r = Transpose(doubled) },
                    else_branch = d () => (float[?, ?] s) { s = Concat <axis = 0> (x, doubled) }>
                q = Identity(x)
            },
            else_branch = b () => (float[?, ?] u, float[?, ?] v) {
                u = Relu(doubled)
                v = Constant <value = float[1, 2] {1.0, 2.0}> ()
            }>
        y = Tanh(chosen)
    }"""
    runs = [(normal(n, 3) + s, c) for n in (2, 70) for s in (3, -3) for c in (TRUE, FALSE)]
    check(device, text, *runs, *runs)


def test_a_branch_on_a_size(device):
    text = """g (float[n] x) => (float[?] y) {
        four = Constant <value_int = 4> ()
        size = Size(x)
        long = Greater(size, four)
        y = If(long) <
            then_branch = a () => (float[?] p) { p = Neg(x) },
            else_branch = b () => (float[?] q) { q = Concat <axis = 0> (x, x) }>
    }"""
    check(device, text, *([normal(n)] for n in (3, 5, 4, 9, 0)))


GROWING = """g (int64 limit, bool go, float[n, 90] x, float bound)
        => (float[?, 90] rows, float[90] last, float[?, 90] each) {
    first = Constant <value_int = 0> ()
    start = Gather(x, first)
    weights = Sigmoid(x)
    rows, last, each = Loop(limit, go, x, start) <
        body = b (int64 i, bool going, float[?, 90] so_far, float[90] state)
                => (bool again, float[?, 90] longer, float[90] next, float[90] shown) {
            row = Gather(weights, i)
            next = Add(state, row)
            axes = Constant <value_ints = [0]> ()
            lifted = Unsqueeze(next, axes)
            longer = Concat <axis = 0> (so_far, lifted)
            mean = ReduceMean <keepdims = 0> (next)
            again = Less(mean, bound)
            shown = Identity(state)
        }>
}"""


def test_a_loop_whose_state_grows_and_whose_data_ends_it(device):
    runs = [(5, TRUE, 99), (9, TRUE, 1.2), (0, TRUE, 99), (4, FALSE, 99), (9, TRUE, 99)]
    compilations = check(
        device, GROWING, *((n, go, normal(9, 90), np.float32(bound)) for n, go, bound in runs)
    )
    assert compilations[-1] == compilations[0]


def test_a_bad_index_in_a_loop_is_an_error(device):
    session = open_session(parse(GROWING), device)
    with pytest.raises(anygpu.InputError, match="out of range"):
        session.run({"limit": 5, "go": True, "x": normal(2, 90), "bound": 99.0})


def test_nested_loops_that_slice_by_their_counters(device):
    text = """g (float[n] x) => (float[1] y) {
        n = Size(x)
        zero = Constant <value_floats = [0.0]> ()
        origin = Constant <value_ints = [0]> ()
        y = Loop(n, "", zero) <body = a (int64 i, bool c, float[1] s) => (bool d, float[1] t) {
            d = Identity(c)
            t = Loop(i, "", s) <body = b (int64 j, bool e, float[1] u) => (bool f, float[1] v) {
                f = Identity(e)
                start = Unsqueeze(j, origin)
                end = Unsqueeze(i, origin)
                part = Slice(x, start, end)
                total = ReduceSum(part)
                v = Add(u, total)
            }>
        }>
    }"""
    check(device, text, *([normal(n)] for n in (4, 9, 1, 0)))


def test_a_scan_with_axes_and_directions(device):
    text = """g (float[70] h, float[70, n] x, float[n, 70] z)
            => (float[70] last, float[70, ?] a, float[?, 70] b) {
        last, a, b = Scan(h, x, z) <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1, 0], scan_output_directions = [0, 1],
            body = s (float[70] state, float[70] p, float[70] q)
                    => (float[70] next, float[70] u, float[70] v) {
                product = Mul(state, p)
                next = Add(product, q)
                u = Tanh(next)
                v = Sub(p, h)
            }>
    }"""
    check(device, text, *((normal(70), normal(70, n), normal(n, 70)) for n in (3, 1, 6)))


@pytest.mark.parametrize("lengths", [None, [3, 1], [2, 3]])
def test_the_batched_scan_of_opset_8(device, lengths):
    declared, name = ("int64[2] lengths,", "lengths") if lengths else ("", '""')
    text = f"""g ({declared} float[2, 5] h, float[2, 3, 5] x)
            => (float[2, 5] y, float[2, 3, 5] z) {{
        y, z = Scan({name}, h, x) <num_scan_inputs = 1, directions = [1],
            body = s (float[5] state, float[5] p) => (float[5] next, float[5] u) {{
                next = Add(state, p)
                u = Tanh(next)
            }}>
    }}"""
    arrays = [normal(2, 5), normal(2, 3, 5)]
    check(device, text, [lengths, *arrays] if lengths else arrays, opset=8)


def test_one_read_back_size_leads_to_another(device):
    text = """g (float[n] x) => (float[?] y, int64[?] steps, int64[1] count) {
        zero = Constant <value_float = 0.0> ()
        one = Constant <value_int = 1> ()
        positive = Greater(x, zero)
        kept = Compress(x, positive)
        rounded = Ceil(kept)
        total = ReduceSum <keepdims = 0> (rounded)
        end = Cast <to = 7> (total)
        steps = Range(one, end, one)
        count = Shape(steps)
        two = Constant <value_int = 2> ()
        size = Shape(kept)
        half = Div(size, two)
        y, places = TopK(kept, half)
    }"""
    runs = [[normal(n)] for n in (40, 41, 37, 55)]
    compilations = check(device, text, *runs, [-np.ones(5, "float32")], [normal(3000)])
    assert compilations[3] == compilations[1]
