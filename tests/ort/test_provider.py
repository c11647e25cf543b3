"""The provider inside stock ONNX Runtime: what it takes, its options and its errors."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import anygpu
from anygpu.ort.provider import memory, options, provider
from anygpu.ort.tally import TALLY
from tests.ort.sessions import CPU, OURS, RELEASE, model, profiled, session

X = np.arange(-50, 50, dtype=np.float32)
DOUBLE = model("g (float[n] x) => (float[n] y) <float two = {2}> { a = Abs(x) y = Mul(a, two) }")
SPLIT = model(
    """g (float[2, 2] x) => (float[2, 2] y, float[2, 2] a) {
        a = Neg(x) d = Det(a) b = Abs(x) c = Mul(d, b) y = Add(c, a) }"""
)


def test_it_runs_a_model_at_any_size(tmp_path):
    ours, before = session(DOUBLE, tmp_path), TALLY.dispatches
    assert ours.get_providers() == [OURS, CPU]
    for x in (X, X[:7], X[:0], X[:1]):
        np.testing.assert_array_equal(ours.run(None, {"x": x})[0], 2 * abs(x))
    assert profiled(ours) == (4, {})
    assert TALLY.dispatches > before


def test_a_late_overflow_of_float16_is_repeated(first_use):
    """By then, runs take the shortcut that does not wait at the node."""
    squared = model(
        """g (float16[4, 4] x) => (float16[4, 4] y) {
            a = MatMul(x, x) b = MatMul(a, x) c = Abs(b) d = Sqrt(c) y = Sqrt(d) }"""
    )
    ours = session(squared)
    for size in (1, 1, 1, 1, 256, 256, 1):
        (y,) = ours.run(None, {"x": np.eye(4, dtype=np.float16) * size})
        np.testing.assert_allclose(y, np.eye(4) * size**0.75, rtol=1e-3)


def test_it_is_also_among_the_devices():
    anygpu.ort.register()
    settings = onnxruntime.SessionOptions()
    found = [device for device in onnxruntime.get_ep_devices() if device.ep_name == OURS]
    settings.add_provider_for_devices(found[:1], {"device": "vulkan"})
    ours = onnxruntime.InferenceSession(DOUBLE, settings)
    assert ours.get_providers()[0] == OURS
    np.testing.assert_array_equal(ours.run(None, {"x": X})[0], 2 * abs(X))
    assert onnxruntime.InferenceSession(DOUBLE).get_providers() == [CPU]


def test_an_operator_that_we_lack_splits_the_model(tmp_path, monkeypatch):
    monkeypatch.delitem(anygpu.onnx.registry.OPERATORS, ("", "Det"), raising=False)
    ours, x = session(SPLIT, tmp_path), np.float32([[1, -2], [3, 4]])
    with pytest.warns(anygpu.FallbackWarning, match="Det: the operator is not implemented") as said:
        for scale in (1, 2):
            y, a = ours.run(None, {"x": x * scale})
            np.testing.assert_allclose(y, 10 * scale**3 * abs(x) - x * scale, rtol=1e-6)
            np.testing.assert_array_equal(a, -x * scale)
    assert len(said) == 1
    assert profiled(ours) == (2 * 2, {"Det": 2})


def test_maps_are_left_to_onnx_runtime_without_a_warning(tmp_path):
    graph = """g (float[n, 2] x) => (seq(map(string, float)) y) {
        p = Softmax(x) y = ai.onnx.ml.ZipMap <classlabels_strings = ["a", "b"]> (p) }"""
    ours = session(model(graph), tmp_path)
    assert ours.run(None, {"x": np.zeros((1, 2), np.float32)}) == [[{"a": 0.5, "b": 0.5}]]
    assert profiled(ours) == (1, {"ZipMap": 1})


def test_control_flow_with_values_from_around_it(tmp_path):
    graph = """g (int64 count, bool flip, float[n] x) => (float[n] y) <float two = {2}> {
        y = Loop(count, "", x) <body = b (int64 i, bool go, float[n] v) => (bool on, float[n] w) {
            on = Identity(go)
            step = If(flip) <
                then_branch = t () => (float[n] a) { a = Mul(x, two) },
                else_branch = e () => (float[n] b) <float three = {3}> { b = Mul(x, three) }>
            w = Add(v, step) }> }"""
    ours = session(model(graph), tmp_path)
    for count, flip, factor in [(3, True, 7), (2, False, 7), (0, True, 1)]:
        feeds = {"count": np.array(count, np.int64), "flip": np.array(flip), "x": X}
        np.testing.assert_array_equal(ours.run(None, feeds)[0], X * factor)
    groups, on_cpu = profiled(ours)
    if RELEASE >= (1, 27):
        assert (groups, on_cpu) == (3, {})
    else:
        assert on_cpu.keys() == {"Loop", "If"} and groups >= 10


def test_a_branch_that_we_lack_leaves_us_the_other(tmp_path, monkeypatch):
    monkeypatch.delitem(anygpu.onnx.registry.OPERATORS, ("", "Det"), raising=False)
    graph = """g (bool c, float[2, 2] x) => (float y) { y = If(c) <
        then_branch = t () => (float a) { a = Det(x) },
        else_branch = e () => (float b) { b = ReduceSum <keepdims = 0> (x) }> }"""
    ours, x = session(model(graph), tmp_path), np.float32([[1, 2], [3, 4]])
    with pytest.warns(anygpu.FallbackWarning, match="Det"):
        results = [ours.run(None, {"c": np.array(c), "x": x})[0] for c in (True, False)]
    np.testing.assert_allclose(results, [-2, 10], rtol=1e-6)
    assert profiled(ours) == (1, {"If": 2, "Det": 1})


def test_a_scan_that_we_lack_a_part_of_leaves_us_the_rest(tmp_path, monkeypatch):
    monkeypatch.delitem(anygpu.onnx.registry.OPERATORS, ("", "Det"), raising=False)
    graph = """g (float[2, 2] x, float[3, 2, 2] rows) => (float[2, 2] y, float[3, 2, 2] all) {
        y, all = Scan(x, rows) <num_scan_inputs = 1, body = b (float[2, 2] s, float[2, 2] r)
            => (float[2, 2] t, float[2, 2] u) { d = Det(r) t = Add(s, d) u = Mul(t, r) }> }"""
    ours, rows = session(model(graph), tmp_path), X[:12].reshape(3, 2, 2)
    with pytest.warns(anygpu.FallbackWarning, match="Det"):
        y, scanned = ours.run(None, {"x": np.zeros((2, 2), np.float32), "rows": rows})
    np.testing.assert_allclose(y, -6, rtol=1e-3)
    np.testing.assert_allclose(scanned, rows * [[[-2]], [[-4]], [[-6]]], rtol=1e-3)
    assert profiled(ours) == (3, {"Scan": 1, "Det": 3})


def test_a_weight_that_is_also_an_input_can_be_fed():
    ours = session(model("g (float[n] x, float k = {2}) => (float[n] y) { y = Mul(x, k) }"))
    np.testing.assert_array_equal(ours.run(None, {"x": X})[0], 2 * X)
    np.testing.assert_array_equal(ours.run(None, {"x": X, "k": np.array(5, np.float32)})[0], 5 * X)


def test_a_wrong_shape_within_the_model_is_only_a_hint():
    graph = """g (float[n] x, int64 at) => (float[m] y) <float[3] part> {
        all = SequenceConstruct(x, x) part = SequenceAt(all, at) y = Neg(part) }"""
    ours = session(model(graph))
    np.testing.assert_array_equal(ours.run(None, {"x": X, "at": np.array(1, np.int64)})[0], -X)


def test_parallel_execution_runs_the_group_on_another_thread():
    anygpu.ort.register()
    settings = onnxruntime.SessionOptions()
    settings.execution_mode, settings.inter_op_num_threads = (
        onnxruntime.ExecutionMode.ORT_PARALLEL,
        2,
    )
    ours = onnxruntime.InferenceSession(DOUBLE, settings, [(OURS, {"device": "vulkan"})])
    for x in (X, X + 1, X + 2):
        np.testing.assert_array_equal(ours.run(None, {"x": x})[0], 2 * abs(x))


def test_shapes_from_values_and_random_numbers_are_not_replayed():
    graph = "g (float[n] x, int64[2] to) => (float[a, b] y) { y = Reshape(x, to) }"
    reshaping, shapes = session(model(graph)), [(2, 50), (2, 50), (4, 25)]
    assert [reshaping.run(None, {"x": X, "to": np.int64(to)})[0].shape for to in shapes] == shapes
    drawing = session(model("g (float[n] x) => (float[n] y) { y = RandomUniformLike(x) }"))
    assert len({drawing.run(None, {"x": X})[0].tobytes() for _ in range(3)}) == 3


def test_threads_and_sessions_keep_their_results_apart():
    sessions = session(DOUBLE), session(DOUBLE, disable_metacommands=True)

    def work(number):
        x = X[: 50 + number % 7] + number
        return np.array_equal(sessions[number % 2].run(None, {"x": x})[0], 2 * abs(x))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(400)))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("auto", "model", True)),
        ({"precision": "fp16", "disable_metacommands": "True"}, ("auto", "fp16", False)),
        ({"performance_preference": "minimum_power"}, ("min-power", "model", True)),
        ({"performance_preference": "high_performance"}, ("high-performance", "model", True)),
        ({"device_id": "1", "device_filter": "any"}, ("vulkan:7", "model", True)),
        ({"device_id": "1", "device": "vulkan:0"}, ("vulkan:0", "model", True)),
    ],
)
def test_options(monkeypatch, given, expected):
    monkeypatch.delenv("ANYGPU_DEVICE", raising=False)
    monkeypatch.setattr(options.adapters, "device_for", lambda index, _: {1: "vulkan:7"}[index])
    assert options.options_of(given) == (*expected, None, None)


def test_a_priority_reaches_the_device():
    ours = session(DOUBLE, priority="low")
    newest = list(provider.PROVIDERS._instances.values())[-1][1]
    assert newest.device._queue is anygpu.Device("vulkan", priority="low")._queue
    np.testing.assert_array_equal(ours.run(None, {"x": X})[0], 2 * abs(X))
    with pytest.raises(Exception, match="priority must be 'normal' or 'low', not 'high'"):
        session(DOUBLE, priority="high")


def test_options_reach_the_kernels_and_unknown_ones_are_said():
    square = model("g (float[8, 8] x) => (float[8, 8] y) { a = MatMul(x, x) y = MatMul(a, a) }")
    with pytest.warns(UserWarning, match=r"unknown options \['arena'\]"):
        half = session(square, precision="fp16", device_id=0, arena=1)
    x = np.eye(8, dtype=np.float32) * np.float32(1 + 2**-14)  # float16 rounds its square to 1
    assert half.run(None, {"x": x})[0][0, 0] == 1
    assert session(square).run(None, {"x": x})[0][0, 0] > 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"precision": "int2"}, "precision is 'int2'"),
        ({"device": "vulkan:9"}, "no device 'vulkan:9'"),
        ({"device_filter": "npu"}, "only on GPUs"),
    ],
)
def test_a_wrong_option_is_named(given, message):
    with pytest.raises(RuntimeError, match=message):
        session(DOUBLE, **given)


def test_with_no_gpu_it_takes_nothing_and_says_so(tmp_path, monkeypatch):
    monkeypatch.delenv("ANYGPU_DEVICE", raising=False)
    monkeypatch.setattr(anygpu.runtime.device.choice, "adapters", list)
    ours = session(DOUBLE, tmp_path, device="auto")
    with pytest.warns(anygpu.FallbackWarning, match="there is no GPU"):
        np.testing.assert_array_equal(ours.run(None, {"x": X})[0], 2 * abs(X))
    assert profiled(ours) == (0, {"Abs": 1, "Mul": 1})


def test_errors_are_onnx_runtimes_and_the_session_goes_on():
    errors = onnxruntime.capi.onnxruntime_pybind11_state
    ours = session(model("g (float[n] x, int64[1] i) => (float[1] y) { [pick] y = Gather(x, i) }"))
    for _ in range(2):  # a size's later runs take a shorter way
        with pytest.raises(Exception, match=r"'pick'.*index is out of range") as raised:
            ours.run(None, {"x": X, "i": np.int64([100])})
        assert raised.type in (errors.InvalidArgument, errors.Fail)
        assert ours.run(None, {"x": X, "i": np.int64([99])}) == [49]
    assert ours.get_providers()[0] == OURS


def test_running_out_of_memory_says_so(monkeypatch):
    from anygpu.backends.vulkan.memory import Allocator

    real, ours = Allocator.allocate, session(DOUBLE)
    monkeypatch.setattr(
        Allocator, "allocate", lambda self, _, *rest, **named: real(self, 1 << 50, *rest, **named)
    )
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.Fail, match="out of memory"):
        ours.run(None, {"x": X})


def test_a_thousand_sessions_leak_nothing(device):
    weights = ", ".join(map(str, range(4096)))
    source = model(
        f"g (float k) => (float[4096] y) <float[4096] w = {{{weights}}}> {{ y = Mul(w, k) }}"
    )

    def use(count):
        for number in range(count):
            assert (
                session(source).run(None, {"k": np.array(number, np.float32)})[0][2] == 2 * number
            )
        gc.collect()
        blocks = device._queue.backend._allocator._blocks.values()
        device._queue.backend.allocated()  # frees what waited for the GPU
        spare = sum(end - start for each in blocks for block in each for start, end in block._free)
        return device._queue.backend.allocated() - spare, len(memory._blocks)

    assert use(1) == use(1000)


@pytest.mark.slow
def test_onnxs_own_cases():
    """ONNX Runtime adds default attributes and rewrites nodes, and we must still take them all."""
    from tests.conformance import suite

    ran = 0
    for name, case in suite.cases().items():
        has_no_numpy_type = any(x.dtype.kind == "V" for x in (*case.inputs, *case.expected))
        if name in suite.remaining() or "expanded" in name or has_no_numpy_type:
            continue
        source = case.model.SerializeToString()
        try:
            names = [x.name for x in onnxruntime.InferenceSession(source).get_inputs()]
        except Exception:  # an opset or a type that it refuses
            continue
        results = session(source).run(None, dict(zip(names, case.inputs, strict=True)))
        case.compare(results, case.expected)
        ran += 1
    assert ran > 1000
