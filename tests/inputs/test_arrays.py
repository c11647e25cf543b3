"""Arrays of every layout go in unchanged, and what comes out belongs to the caller alone."""

import itertools
import warnings

import numpy as np
import pytest
from onnx import numpy_helper

import anygpu
from tests.inputs.models import parse
from tests.onnx.cases import normal
from tests.ort import sessions

X = normal(10, 12)  # more than a shape may have, so that a binding uploads it
DOUBLE = parse("g (float[n, m] x) => (float[n, m] y) { y = Add(x, x) }")


class Tagged(np.ndarray):
    """Like a class with units, it lets nothing be computed with it."""

    def __array_ufunc__(self, *arguments, **options):
        return NotImplemented


def layouts(x, folder):
    """Each has the elements of `x`, but for the last two, which repeat some."""
    (frozen := x.copy()).flags.writeable = False
    np.save(folder / "x.npy", x)
    record = np.zeros(x.shape, [("tag", "u1"), ("value", x.dtype)])
    record["value"] = x
    with warnings.catch_warnings(action="ignore"):
        matrix = np.asmatrix(x)
    return {
        "strided": x.repeat(2, 0).repeat(3, 1)[::2, ::3],
        "reversed": x[::-1, ::-1].copy()[::-1, ::-1],
        "Fortran": np.asfortranarray(x),
        "read-only": frozen,
        "unaligned": np.frombuffer(b"?" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        "field": record["value"],
        "swapped": x.astype(x.dtype.newbyteorder()),
        "mapped": np.load(folder / "x.npy", mmap_mode="r"),
        "subclass": x.view(Tagged),
        "matrix": matrix,
        "masked": np.ma.masked_array(x),
        "broadcast": np.broadcast_to(x[:1], x.shape),
        "overlapping": np.lib.stride_tricks.as_strided(x, x.shape, [x.itemsize] * 2),
    }


def check_layouts(double, folder, x=X, without=()):
    for name, given in layouts(x, folder).items():
        if name not in without:
            plain = np.array(given, x.dtype, order="C")
            y = double(given)
            assert (type(y), y.dtype, y.flags.writeable) == (np.ndarray, x.dtype, True), name
            np.testing.assert_array_equal(y, 2 * plain, name)
            np.testing.assert_array_equal(np.asarray(given), plain, name)


ENTRANCES = {
    "run": lambda session, x: session.run({"x": x}),
    "run_async": lambda session, x: session.run_async({"x": x}).result(),
    "bind": lambda session, x: session.bind({"x": x}).run(),
    "state": lambda session, x: (
        session.run({"x": x}, state := anygpu.State({"y": "x"})) | {"y": state["y"]}
    ),
}


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_a_session_takes_any_layout(where, entrance, tmp_path):
    session = anygpu.Session(DOUBLE, where)
    check_layouts(lambda x: ENTRANCES[entrance](session, x)["y"], tmp_path)


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_masked_elements_are_refused(device, entrance):
    masked = np.ma.masked_greater(X, 0)
    for given in (masked, list(masked)):
        with pytest.raises(anygpu.InputError, match="input 'x' has masked elements"):
            ENTRANCES[entrance](anygpu.Session(DOUBLE, device), given)
    with pytest.raises(anygpu.InputError, match="has masked elements"):
        device.tensor(masked)


def test_large_arrays_which_several_threads_copy(device, tmp_path):
    session = anygpu.Session(DOUBLE, device)
    check_layouts(lambda x: session.run({"x": x})["y"], tmp_path, normal(700, 801))


def test_layouts_reach_loops_and_the_host(where, tmp_path):
    model = parse(
        """g (float[n, m] x) => (float[n, m] y) <float[1] start = {0}> {
        last, y = Scan <num_scan_inputs = 1, body = b (float[1] s, float[m] row)
            => (float[1] t, float[m] twice) { t = Neg(s) twice = Add(row, row) }> (start, x) }"""
    )
    session = anygpu.Session(model, where)
    check_layouts(lambda x: session.run({"x": x})["y"], tmp_path)


@pytest.mark.parametrize("on_gpu", [True, False])
def test_the_low_level_interface_takes_any_layout(device, on_gpu, tmp_path):
    device, graph = device if on_gpu else anygpu.Device("cpu"), anygpu.Graph()
    program = device.compile(graph, {"y": graph.input("x", ["n", "m"]) * 2})

    def written(x):
        (tensor := device.empty(x.shape)).write(x)
        return tensor

    def as_constant(x):
        constants = anygpu.Graph()
        y = constants.constant(x) * constants.input("two", [])
        return device.compile(constants, {"y": y})(two=np.float32(2))["y"]

    for form in (lambda x: x, device.tensor, written):
        check_layouts(lambda x, form=form: program(x=form(x))["y"], tmp_path)
    check_layouts(as_constant, tmp_path)


def test_the_provider_takes_any_layout(tmp_path):
    session = sessions.session(DOUBLE.SerializeToString())
    # ONNX Runtime drops an array's byte order before any provider sees it.
    check_layouts(lambda x: session.run(None, {"x": x})[0], tmp_path, without=["swapped"])


def test_the_items_of_a_sequence_may_have_any_layout(tmp_path):
    model = parse(
        "g (seq(float[n, m]) x) => (float[n, m] y) <int64 zero = {0}> "
        "{ item = SequenceAt(x, zero) y = Add(item, item) }"
    )
    session = anygpu.Session(model, "cpu")
    check_layouts(lambda x: session.run({"x": [x]})["y"], tmp_path)


def passing_on():
    """Each output is an input, a weight or another output, or a view of one."""
    model = parse(
        """g (float[n, m] x, int64 turns, bool c) => (float[n, m] x, float[10, 12] w,
            float[n, m] same, float[n, m] again, float[?] flat, float[10, 12] stored,
            float[2] fixed, int64[2] shape, float[n, m] sum, float[n, m] twin, float[n, m] looped,
            float[n, m] looped_too, float[10, 12] looped_weight, float[n, m] looped_sum,
            float[n, m] scanned, float[n, m] chosen) <int64[1] all = {-1}> {
        same = Identity(x)
        again = Identity(same)
        flat = Reshape(x, all)
        stored = Identity(w)
        fixed = Constant <value = float[2] {1, 2}> ()
        shape = Shape(x)
        sum = Add(x, x)
        twin = Identity(sum)
        looped, looped_too, looped_weight, looped_sum = Loop(turns, c, x, x, w, sum) <
            body = b (int64 i, bool on, p, q, r, s) => (bool on, p, q, r, s) {}>
        scanned, rows = Scan <num_scan_inputs = 1, scan_input_axes = [0], body = s (float[n, m] u,
            float[m] row) => (u2, v) { u2 = Identity(u) v = Neg(row) }> (x, x)
        chosen = If(c) <then_branch = t () => (float[n, m] a) { a = Identity(x) },
            else_branch = e () => (float[n, m] z) { z = Identity(sum) }>
        }"""
    )
    model.graph.initializer.append(numpy_helper.from_array(X + 1, "w"))
    return model


def arrays_in(outputs):
    for value in outputs.values():
        yield from value if isinstance(value, list) else [value]


def check_independence(run, x):
    """Three runs, since a repeated one may take a shorter path."""
    runs = [run(x) for _ in range(3)]
    expected = [np.array(y) for y in arrays_in(runs[0])]
    for a, b in itertools.combinations([x, *(y for each in runs for y in arrays_in(each))], 2):
        assert not np.shares_memory(a, b)
    run(-x)
    for each in runs:
        np.testing.assert_equal(list(arrays_in(each)), expected)
    for y in (y for each in runs for y in arrays_in(each)):
        y[...] = 7
    np.testing.assert_equal(list(arrays_in(run(x))), expected)


@pytest.mark.parametrize("turns", [0, 2])
def test_outputs_share_no_memory(where, turns):
    session = anygpu.Session(passing_on(), where)
    check_independence(lambda x: session.run({"x": x, "turns": turns, "c": True}), X.copy())
    binding = session.bind({"turns": turns, "c": False, "x": X})
    check_independence(lambda x: binding.run_async().result(), X.copy())


@pytest.mark.parametrize("turns", [0, 2])
def test_outputs_that_stay_on_the_device_share_no_memory(device, turns):
    session, x = anygpu.Session(passing_on(), device), device.tensor(X)
    feeds, wanted = {"x": x, "turns": turns, "c": True}, {y.name: "tensor" for y in session.outputs}
    expected, tensors = session.run(feeds), session.run(feeds, outputs=wanted)
    x.write(-X)
    session.run(feeds, outputs=wanted)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(tensor.numpy(), expected[name], name)
        tensor.write(np.full(tensor.shape, 7, tensor.dtype))
    np.testing.assert_array_equal(x.numpy(), -X)


@pytest.mark.filterwarnings("ignore::anygpu.FallbackWarning")
@pytest.mark.parametrize("on_gpu", [True, False])
def test_what_the_cpu_passes_on_shares_no_memory(device, on_gpu):
    model = parse(
        """g (float[n, m] x) => (seq(float[n, m]) list, seq(float[n, m]) same, float[n, m] item,
            float[n, m] held) <int64 zero = {0}> {
        list = SequenceConstruct(x, x)
        same = Identity(list)
        item = SequenceAt(list, zero)
        box = Optional(x)
        held = OptionalGetElement(box) }"""
    )
    session = anygpu.Session(model, device if on_gpu else "cpu")
    check_independence(lambda x: session.run({"x": x}), X.copy())


def test_a_sequence_that_is_passed_through_is_copied(where):
    session = anygpu.Session(parse("g (seq(float[n, m]) x) => (seq(float[n, m]) x) {}"), where)
    check_independence(lambda x: session.run({"x": [x]}), X.copy())


@pytest.mark.parametrize("node", ["Identity(x)", "Add(x, x)"])
def test_a_state_shares_no_memory_with_the_caller(where, node):
    model = parse(
        f"g (float[n, m] x) => (float[n, m] next, float[n, m] y) "
        f"{{ next = {node} y = Identity(next) }}"
    )
    session, state, x = anygpu.Session(model, where), anygpu.State({"next": "x"}), X.copy()
    factor, outputs = 1 + ("Add" in node), [session.run({"x": x}, state)["y"]]
    x[...] = 7
    for step in range(1, 5):
        np.testing.assert_array_equal(outputs[-1], X * factor**step)
        outputs[-1][...] = state["x"][...] = step
        outputs.append(session.run({}, state)["y"])
    assert [y.max() for y in outputs[:-1]] == [1, 2, 3, 4]


def test_the_outputs_of_a_program_share_no_memory(device):
    graph = anygpu.Graph()
    x = graph.input("x", X.shape)
    outputs = {"x": x, "view": x[::2], "weight": graph.constant(X), "a": x + x, "b": x + x}
    for each in (device, anygpu.Device("cpu")):
        program = each.compile(graph, outputs)
        check_independence(lambda x, program=program: program(x=x), X.copy())


def test_the_outputs_of_the_provider_share_no_memory():
    session = sessions.session(DOUBLE.SerializeToString())
    check_independence(lambda x: {"y": session.run(None, {"x": x})[0]}, X.copy())
