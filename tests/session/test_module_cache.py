"""A compiled model is data that the cache keeps. No entry may ever change a result."""

import collections
import contextlib
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import anygpu
from anygpu.backends import cache
from anygpu.backends.vulkan.backend import VulkanBackend
from anygpu.compiler.compilation import Compilation
from anygpu.module import file
from anygpu.module.function import Signature
from anygpu.module.module import Block, Example, Module, Stage
from anygpu.onnx.model import Model
from anygpu.runtime.submission import Submission
from tests.images.models import PHOTO, UPSCALER, parse
from tests.models import zoo

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.standard_normal((64, 48), np.float32)
BIAS = RANDOM.standard_normal(48, np.float32)
PACKAGE = os.path.dirname(anygpu.__file__)
MINILM_INPUTS = "input_ids", "attention_mask", "token_type_ids"

COUNTING = parse(
    "(float[2] x, int64 n) => (float[2] y, float[m, 2] all) <float half = {0.5}, bool on = {1}>",
    """y, all = Loop(n, on, x) <body = b (int64 i, bool go, float[2] s) =>
        (bool more, float[2] t, float[2] each) {
            more = Identity(go)  t = Add(s, half)  each = Neg(s) }>""",
)
BRANCHING = parse(
    "(float[n] x) => (float[n] y) <float zero = {0}>",
    """s = ReduceSum<keepdims = 0>(x)  c = Greater(s, zero)
    y = If(c) <then_branch = a () => (float[n] p) { p = Relu(x) },
               else_branch = b () => (float[n] q) { q = Neg(x) }>""",
)
APPENDING = parse(
    "(float[1, n, 8] x, float[1, p, 8] past) => (float[1, t, 8] present, float y)",
    "present = Concat<axis = 1>(past, x)  y = ReduceSum<keepdims = 0>(present)",
)


def layer(path, weights=WEIGHTS, activation="Tanh", external=False):
    body = f"p = MatMul(x, w)  q = Add(p, b)  y = {activation}(q)"
    model = parse("(float[n, 64] x) => (float[n, 48] y)", body)
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (weights, BIAS), "wb"))
    path.with_suffix(".data").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=external, location=f"{path.stem}.data")
    return path


def check(session, rows, weights=WEIGHTS, activation=np.tanh, tolerance=1e-4):
    x = RANDOM.standard_normal((rows, 64), np.float32) / 8
    y = session.run({"x": x})["y"]
    np.testing.assert_allclose(y, activation(x @ weights + BIAS), atol=tolerance)


def entries():
    return sorted((cache.directory() / file.FOLDER).iterdir())


@pytest.fixture
def load(device):
    return lambda model, **options: anygpu.Session(model, device, fallback=False, **options)


@pytest.fixture
def warm(monkeypatch):
    """Within it, parsing a model or compiling a graph is a failure."""

    @contextlib.contextmanager
    def without_compiler():
        with monkeypatch.context() as patch:
            for kind, method in ((Model, "__init__"), (Compilation, "lowering")):
                patch.setattr(kind, method, lambda *_, name=kind.__name__: pytest.fail(name))
            yield

    return without_compiler


@contextlib.contextmanager
def counted_calls():
    calls = collections.Counter()

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            calls[frame.f_code.co_qualname] += 1

    sys.setprofile(count)
    try:
        yield calls
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("external", [False, True])
def test_a_warm_start_compiles_nothing(load, warm, tmp_path, external):
    with load(path := layer(tmp_path / "m.onnx", external=external)) as session:
        session.prepare([{"n": 1}, {"n": 700}])
    with warm():
        for rows in (1, 300, 1024):
            check(load(path), rows)


def test_a_warm_start_imports_neither_onnx_nor_the_compiler(tmp_path):
    program = """if True:
        import sys, numpy, anygpu
        session = anygpu.Session(sys.argv[1], "vulkan", fallback=False)
        session.run({"x": numpy.ones((9, 64), "f4")})
        print([x in sys.modules for x in ("onnx", "anygpu.compiler.lower")])"""
    command = [sys.executable, "-c", program, layer(tmp_path / "m.onnx")]
    outputs = [subprocess.check_output(command, text=True).strip() for _ in range(2)]
    assert outputs[1] == "[False, False]"


def test_a_module_grows_in_a_later_session(load, warm, tmp_path):
    check(load(path := layer(tmp_path / "m.onnx")), 1)
    with load(path) as session:
        check(session, 5000)
    with warm():
        for rows in (1, 5000):
            check(load(path), rows)


def test_loops_branches_state_and_pictures_come_from_the_cache(load, warm):
    models = [x.SerializeToString() for x in (COUNTING, BRANCHING, APPENDING)]
    x, row = np.float32([1, -3]), np.ones((1, 1, 8), np.float32)

    def results():
        counting, branching, appending = map(load, models)
        state, sums = anygpu.State({"present": "past"}), []
        for step in range(4):
            given = {"x": row} | ({} if step else {"past": row[:, :0]})
            sums.append(appending.run(given, state)["y"].item())
        picture = load(UPSCALER).run({"image": PHOTO}, outputs={"upscaled": "pixels"})
        return [
            counting.run({"x": x, "n": np.array(6)})["y"].tolist(),
            [branching.run({"x": each})["y"].tolist() for each in (x, -x)],
            sums,
            picture["upscaled"].tobytes(),
        ]

    first = results()
    assert first[:3] == [[4, 0], [[-1, 3], [0, 3]], [8, 16, 24, 32]]
    with warm():
        assert results() == first


@pytest.mark.parametrize("external", [False, True])
def test_a_changed_model_never_meets_the_old_module(load, tmp_path, external):
    path = tmp_path / "m.onnx"
    check(load(layer(path, external=external)), 6)
    check(load(layer(path, -WEIGHTS, external=external)), 6, -WEIGHTS)
    check(load(layer(path, activation="Abs", external=external)), 6, activation=np.abs)


def test_weights_that_change_in_place_under_their_old_time_are_seen(load, tmp_path, monkeypatch):
    monkeypatch.setattr("anygpu.onnx.files.MOST_COPIED_WEIGHTS", 0)
    monkeypatch.setattr("anygpu.onnx.files._TICK_NS", 0)
    check(load(path := layer(tmp_path / "m.onnx", external=True)), 6)
    changed, data = WEIGHTS.copy(), path.with_suffix(".data")
    changed[3, 5], before = 9, data.stat()
    with data.open("r+b") as opened:
        opened.write(changed.tobytes())
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    check(load(path), 6, changed)


def test_options_and_versions_have_modules_of_their_own(load, tmp_path, monkeypatch):
    check(load(path := layer(tmp_path / "m.onnx"), precision="fp16"), 40, tolerance=1e-2)
    for options in ({}, {"metacommands": False}, {"sizes": {"n": 40}}):
        before = entries()
        check(load(path, **options), 40, tolerance=1e-5)
        assert len(entries()) > len(before)
    monkeypatch.setattr(file, "_version", lambda: "another")
    before = entries()
    check(load(path), 40)
    assert len(entries()) == len(before) + 2  # its interface and its module


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(path.read_bytes()[::-1]),
        lambda path: path.write_bytes(b""),
        lambda path: cache.store(file.FOLDER, path.name, b"sealed, but no module"),
        lambda path: file.store(path.name, file._File({}, b"of another kind")),
    ],
)
def test_a_damaged_entry_costs_only_time(load, warm, tmp_path, damage):
    check(load(path := layer(tmp_path / "m.onnx")), 6)
    for entry in entries():
        damage(entry)
    check(load(path), 6)
    with warm():
        check(load(path), 6)


def test_sessions_may_write_one_entry_at_once(load, tmp_path):
    path, rows = layer(tmp_path / "m.onnx"), (1, 3, 200, 2000)
    with ThreadPoolExecutor(len(rows)) as pool:
        list(pool.map(lambda count: check(load(path), count), rows))
    with load(path) as session:
        for count in rows:
            check(session, count)


def test_a_module_may_grow_while_it_is_written():
    """Writing a type calls Python, so another thread can run then. msgspec would crash."""
    examples = {name: Example(np.dtype(np.float32)) for name in "abc"}
    signature = Signature({}, {}, {}, None, (), frozenset())
    stage = Stage(examples, [], None, {}, {}, signature, (), {}, {}, [], [], None)
    module = Module({"first": Block([], [stage])})
    before = file.encode(module)

    def grow(frame, event, _):
        if event == "call" and frame.f_code.co_name == "plain":
            module.entries[f"{len(module.entries)}"] = Block([])
            module.entries["first"].stages.clear()

    sys.setprofile(grow)
    try:
        assert file.encode(module) == before
    finally:
        sys.setprofile(None)
    assert len(module.entries) > 1


@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_no_weight_is_written_to_the_cache(load, tmp_path, precision):
    check(load(layer(tmp_path / "m.onnx"), precision=precision), 40, tolerance=1e-2)
    stored = b"".join(path.read_bytes() for path in entries())
    for weights in (WEIGHTS, WEIGHTS.T, BIAS):
        for dtype in (np.float32, np.float16):
            assert weights.astype(dtype).tobytes()[:8] not in stored


def test_a_run_takes_a_general_plan_and_does_not_wait_for_the_best(load, tmp_path, monkeypatch):
    check(session := load(layer(tmp_path / "m.onnx")), 200)
    lowering, allowed, lowered = Compilation.lowering, threading.Event(), []

    def held_back(compilation, bindings, *others):
        assert allowed.wait(60)
        lowered.append(dict(bindings))
        return lowering(compilation, bindings, *others)

    monkeypatch.setattr(Compilation, "lowering", held_back)
    check(session, 300)
    assert not lowered
    allowed.set()
    session.close()
    assert lowered == [{"n": 300}]


def test_preparing_a_range_leaves_nothing_to_compile(load, warm, tmp_path, monkeypatch):
    session, runs, start = load(layer(tmp_path / "m.onnx")), [], Submission.start
    with monkeypatch.context() as patch:
        patch.setattr(Submission, "start", lambda *given: runs.append(1) or start(*given))
        session.prepare({"n": range(1, 1500)})
    assert 5 <= len(runs) < 30
    with warm(), session:
        for rows in (*range(1, 7), 256, 257, 1024, 1025, 1499):
            check(session, rows)


def test_a_range_skips_what_the_model_refuses(load, warm):
    model = parse(
        "(float[n] x) => (float[m, 7] y) <int64[2] s = {-1, 7}>", "r = Reshape(x, s)  y = Neg(r)"
    )
    (session := load(model)).prepare({"x": (range(1, 5000),)})
    with warm():
        assert session.run({"x": np.ones(4998, np.float32)})["y"].shape == (714, 7)
    with pytest.raises(anygpu.InputError, match="7"):
        session.prepare({"n": range(1, 7)})
    for sizes, message in ((range(0), "is no size"), (range(2**30), "combinations")):
        with pytest.raises(anygpu.InputError, match=message):
            session.prepare({"n": sizes})


def test_a_counted_loop_does_not_wait_for_each_iteration(load, device, monkeypatch):
    session, given = load(COUNTING), {"x": np.zeros(2, np.float32), "n": np.array(200)}
    session.run(given)
    waits, backend = [], device._queue.backend
    wait = backend.wait
    monkeypatch.setattr(backend, "wait", lambda *given: waits.append(1) or wait(*given))
    outputs = session.run(given)
    assert outputs["y"].tolist() == [100, 100]
    assert outputs["all"][:, 0].tolist() == [-step / 2 for step in range(200)]
    assert len(waits) < 20


@pytest.mark.models
def test_a_warm_start_of_minilm_makes_few_calls(load):
    short, long = (dict.fromkeys(MINILM_INPUTS, np.ones((1, x), np.int64)) for x in (8, 300))
    lengths = [{name: x.shape for name, x in inputs.items()} for inputs in (short, long)]
    load(path := zoo.minilm()).prepare(lengths)
    with counted_calls() as first:
        session = load(path)
        session.run(short)
    with counted_calls() as later:
        session.run(long)
    assert first.total() < 60_000
    assert later.total() < 25_000


def test_a_warm_run_makes_few_calls(monkeypatch):
    """Its work has ended by the time that it waits, or it would poll for as long as that takes."""
    submit = VulkanBackend.submit
    monkeypatch.setattr(VulkanBackend, "submit", lambda *x: (submit(*x), time.sleep(0.1))[0])
    session = anygpu.Session(
        parse("(float[4] x) => (float[4] y)", "y = Relu(x)"), "vulkan", fallback=False
    )
    counts = []
    for _ in range(4):
        with counted_calls() as calls:
            session.run({"x": np.ones(4, np.float32)})
        counts.append(calls.total())
    assert min(counts) <= 25
