"""float16, in a file or under `precision="fp16"`, gives float32's answer where it would break."""

import numpy as np
import onnxruntime
import pytest

import anygpu
from anygpu import ops
from anygpu.ort.provider.whole_run import WholeRun
from anygpu.runtime.gpu_program import GpuProgram
from tests.checking import build, kernels, random
from tests.faults.models import parse


@pytest.fixture(autouse=True)
def nothing_is_remembered(first_use):
    pass


@pytest.fixture
def runs(monkeypatch):
    """Counts those that reach the device."""
    seen, submit = [], GpuProgram.submit
    monkeypatch.setattr(GpuProgram, "submit", lambda *x: seen.append(1) or submit(*x))
    return seen


def error(result, expected):
    result, expected = (np.asarray(x, np.float64) for x in (result, expected))
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


def on_the_cpu(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def check_session(device, model, inputs, precision="fp16", reference=None):
    session = anygpu.Session(model, device, precision=precision, fallback=False)
    assert error(session.run(inputs)["y"], on_the_cpu(reference or model, inputs)[0]) < 0.01
    return session


def residual(dtype, layers=6, gain=1e5):
    """As in T5, a layer adds far more than 65,504, and norms take it away again."""
    name, text, weights = {"float16": "float16", "float32": "float"}[dtype], "", {}
    for n in range(layers):
        weights[f"w{n}"] = (random(32, 32, seed=n) * (gain / 8 if n == 1 else 1)).astype(dtype)
        text += f"n{n} = LayerNormalization(x{n}, g) p{n} = MatMul(n{n}, w{n}) "
        text += f"c{n} = Cast<to=1>(p{n}) h{n} = CastLike(c{n}, g) x{n + 1} = Add(x{n}, h{n}) "
    head = f"g ({name}[n, 32] x0) => ({name}[n, 32] y)"
    weights["g"] = np.ones(32, dtype)
    return parse(f"{head} {{ {text} y = LayerNormalization(x{layers}, g) }}", **weights)


@pytest.mark.parametrize(("dtype", "precision"), [("float16", "model"), ("float32", "fp16")])
def test_an_overflow_costs_one_repeat_and_is_remembered(device, runs, dtype, precision):
    x = random(9, 32, dtype="float16")
    (expected,) = on_the_cpu(residual("float32"), {"x0": x.astype(np.float32)})
    check_session(device, residual("float32", gain=1), {"x0": x.astype(np.float32)})
    for repeats in (1, 0):
        session = anygpu.Session(residual(dtype), device, precision=precision, fallback=False)
        session.run({"x0": np.zeros((9, 32), dtype)})
        runs.clear()
        assert error(session.run({"x0": x.astype(dtype)})["y"], expected) < 0.01
        assert len(runs) == 1 + repeats
    if "cooperative-matrix" in device.info.features:
        assert "scalar_product" not in kernels(session.report().dispatches)


def test_overflows_in_every_layer_take_few_repeats(device, runs):
    def layers(x):
        for n in range(24):
            x = x @ x.graph.constant(np.eye(16, dtype=np.float16) * (1000 if n < 2 else 1.01))
        return x / 4096

    x = random(9, 16, dtype="float16")
    program = device.compile(*build(layers, [x]))
    runs.clear()
    result = program(x0=x)["y0"]
    assert error(result, x.astype(float) * 1e6 * 1.00977**22 / 4096) < 0.01 and len(runs) <= 8


def test_an_output_that_overflows_spoils_no_other(device):
    def both(x):
        large = x @ x.graph.constant(np.eye(16, dtype=np.float16) * 60000)
        return large, ops.softmax(large / 60000)

    x = random(9, 16, dtype="float16")
    large, shares = device.compile(*build(both, [x]))(x0=x).values()
    assert np.isinf(large).any()
    assert error(shares, np.exp(x) / np.exp(x).sum(1, keepdims=True)) < 0.01


def test_a_masks_infinities_are_no_overflow(device, runs):
    def masked(x, mask):
        bias = ops.cast(mask, "float16")
        return ops.softmax(x @ x + bias), ops.reduce_max(bias, 0), ops.reduce_min(bias, 0)

    x, mask = random(16, 16, dtype="float16"), np.triu(np.full((16, 16), -1e9, np.float32), 1)
    program = device.compile(*build(masked, [x, mask]))
    program(x0=x, x1=0 * mask)
    runs.clear()
    shares, _, lowest = program(x0=x, x1=mask).values()
    assert len(runs) == 1 and not np.triu(shares, 1).any() and (lowest[1:] == -np.inf).all()


DECODER = """g (float[1, 16] x, float[n, 16] past) => (float[1, 16] y, float[m, 16] present) {
    key = MatMul(x, w) present = Concat<axis=0>(past, key)
    large = MatMul(x, v) normal = LayerNormalization(large, g) keys = Transpose(present)
    scores = MatMul(normal, keys) scaled = LpNormalization<axis=1>(scores)
    y = MatMul(scaled, present)
}"""


@pytest.mark.parametrize(
    ("w", "v", "first"), [(1, 1e3, 1), (1e3, 1, 1), (1, 1, 1e6)], ids=["inside", "cache", "given"]
)
def test_a_state_survives_the_repeat(device, w, v, first):
    weights = {"w": random(16, 16, seed=1) * w, "v": random(16, 16, seed=2) * v}
    model = parse(DECODER, g=np.ones(16, np.float32), **weights)
    session = anygpu.Session(model, device, precision="fp16", fallback=False)
    state, past = anygpu.State({"present": "past"}), random(2, 16) * first
    for step, size in enumerate([1, 1, 1, 300, 1, 300]):
        x = random(1, 16, seed=step) * size
        result = session.run({"x": x, "past": past} if step == 0 else {"x": x}, state=state)
        expected, past = on_the_cpu(model, {"x": x, "past": past})
        assert error(result["y"], expected) < 0.01 and error(state["past"], past) < 0.01


def test_a_command_list_reports_an_overflow_and_the_next_is_right(device):
    def there_and_back(x):
        factors = (x.graph.constant(np.eye(16, dtype=np.float16) * n) for n in (4096, 1 / 4096))
        return x @ next(factors) @ next(factors)

    x = random(9, 16, dtype="float16") * 100
    program, y = device.compile(*build(there_and_back, [x])), device.empty(x.shape, x.dtype)

    def submit():
        commands = device.commands()
        commands.dispatch(program, inputs={"x0": device.tensor(x)}, outputs={"y0": y})
        device.queue.submit(commands).wait()

    with pytest.raises(anygpu.InputError, match="now kept in float32"):
        submit()
    submit()
    np.testing.assert_array_equal(y.numpy(), x)


@pytest.mark.parametrize("where", ["input", "constant"])
def test_t5s_buckets_of_distances(device, where):
    """The file's log(16) is rounded up, so an unrounded log(2) falls short of a quarter of it."""
    distances = np.arange(8, 128)
    weights = {"eight": np.float16(8), "span": np.float16(np.log(16))}
    head, inputs = "g (int64[n] d) => (int64[n] y)", {"d": distances}
    if where == "constant":
        head, weights, inputs = "g () => (int64[n] y)", weights | inputs, {}
    text = "x = Cast<to=10>(d) a = Div(x, eight) b = Log(a) c = Div(b, span) e = Mul(c, eight)"
    model = parse(f"{head} {{ {text} y = Cast<to=7>(e) }}", **weights)
    result = anygpu.Session(model, device, fallback=False).run(inputs)["y"]
    np.testing.assert_array_equal(result, np.floor(2 * np.log2(distances / 8)))


def test_a_mask_hides_no_overflow_beside_it(device):
    def scores(x, mask):
        masked = x @ x.graph.constant(np.eye(16, dtype=np.float16) * 4096) + mask
        return ops.cumulative_max(masked, 0) / 4096

    x, mask = np.full((9, 16), 100, np.float16), np.float16([0, -np.inf] * 8)
    result = device.compile(*build(scores, [x, mask]))(x0=x, x1=mask)["y0"]
    np.testing.assert_array_equal(result, x + mask)


def test_a_run_that_the_provider_has_submitted_repeats_too(device):
    def normalised(x):
        return ops.softmax(x @ x.graph.constant(np.eye(16, dtype=np.float16) * 60000) / 60000)

    x = random(9, 16, dtype="float16")
    program, run = device.compile(*build(normalised, [x])), WholeRun(lambda: False)
    for _ in range(2):
        run.submit(program, {"x0": x})
        shares = run._finish(run._flight)["y0"]
        assert error(shares, np.exp(x) / np.exp(x).sum(1, keepdims=True)) < 0.01
        run.settle()


@pytest.mark.parametrize("spread", ["Mul(t, f)", "MatMul(t, f)"])
def test_the_sine_of_a_late_timestep(device, spread):
    text = f"a = {spread} s = Sin(a) c = Cos(a) e = Concat<axis=1>(s, c) y = MatMul(e, w)"
    frequencies = np.exp(-np.arange(64, dtype=np.float32) / 7)[None]
    model = parse(
        f"g (float[9, 1] t) => (float[9, 8] y) {{ {text} }}", f=frequencies, w=random(128, 8)
    )
    check_session(device, model, {"t": np.arange(991, 1000, dtype=np.float32)[:, None]})


def test_a_computed_grid(device):
    text = """g (float[1, 8, 96, 96] x) => (float[1, 8, 96, 96] y) {
        h = Conv(x, first) r = Relu(h) flow = Conv(r, second) bounded = Tanh(flow)
        grid = Transpose<perm=[0, 2, 3, 1]>(bounded) y = GridSample(x, grid)
    }"""
    model = parse(text, first=random(8, 8, 1, 1) / 3, second=random(2, 8, 1, 1) / 3)
    check_session(device, model, {"x": random(1, 8, 96, 96)})


LINEAR = "g (float[9, 16] x) => (float[9, 16] y) { h = MatMul(x, a) r = Relu(h) y = MatMul(r, b) }"


@pytest.mark.parametrize(("x", "a", "b"), [(1, 1e-8, 1e4), (1e-4, 1e-4, 1), (1e-8, 1, 1)])
def test_values_that_would_vanish(device, x, a, b):
    model = parse(LINEAR, a=random(16, 16, seed=1) * a, b=random(16, 16, seed=2) * b)
    check_session(device, model, {"x": random(9, 16) * x})


def test_inputs_that_become_small_later(device):
    model = parse(LINEAR, a=random(16, 16, seed=1), b=random(16, 16, seed=2))
    session, tiny = check_session(device, model, {"x": random(9, 16)}), random(9, 16) * 1e-8
    assert error(session.run({"x": tiny})["y"], on_the_cpu(model, {"x": tiny})[0]) < 0.01


@pytest.mark.parametrize(
    "text",
    [
        "c = Conv(x, w) y = Mul(c, s)",
        "scaled = Mul(w, s) y = Conv(x, scaled)",
        "c = Conv(x, w) small = Mul(c, s) tiny = Mul(s, s) t = Div(small, tiny) y = Mul(t, s)",
    ],
)
def test_folding_costs_no_accuracy(device, text):
    def model(name, dtype):
        head = f"g ({name}[1, 8, 6, 6] x) => ({name}[1, 8, 4, 4] y)"
        weights = {"w": random(8, 8, 3, 3) * 1e-3, "s": np.full((1, 8, 1, 1), 1e-4)}
        rounded = {k: x.astype(np.float16).astype(dtype) for k, x in weights.items()}
        return parse(f"{head} {{ {text} }}", **rounded)

    x = (random(1, 8, 6, 6) * 3000).astype(np.float16)
    result = anygpu.Session(model("float16", "float16"), device, fallback=False).run({"x": x})["y"]
    assert (
        error(result, on_the_cpu(model("float", "float32"), {"x": x.astype("float32")})[0]) < 0.01
    )
