"""The search, the references and made-up inputs, with the faults put into copies of the model."""

import numpy as np
import onnx
import onnxruntime
import pytest

from anygpu.onnx.model import Model
from anygpu.qualify.contenders.runner import RunResult
from anygpu.qualify.contenders.search import FaultSearch
from anygpu.qualify.reference import oracles
from anygpu.qualify.reference.cases import make_cases, with_settings
from anygpu.qualify.reference.matching import Tolerance
from anygpu.qualify.reference.subject import Subject

TOLERANCE = Tolerance(False, False)
X = {"x": np.random.default_rng(0).random((4, 8), np.float32)}


class Here:
    """In place of a process, which takes seconds to start."""

    def __init__(self, make, *_):
        self.hosted = make()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def call(self, method, *arguments):
        return method(self.hosted, *arguments)


@pytest.fixture
def judge(tmp_path, monkeypatch):
    monkeypatch.setattr(oracles, "Isolated", Here)

    def make(path):
        (folder := tmp_path / "copies").mkdir()
        subject = Subject(Model(path), folder)
        references = oracles.Oracles(subject, 60, has_onnxruntime=True)
        references.primary = oracles.UNOPTIMISED
        return subject, references

    return make


def first_difference(subject, references, value, factor, unless_shown=None, feeds=X, instead=None):
    """On a runtime that names no kernels, and multiplies `value` by `factor`."""

    def run(path, feeds):
        proto = onnx.load(path)
        graph = proto.graph
        names = [x.name for x in graph.output]
        for node in [x for x in graph.node if value in x.output and unless_shown not in names]:
            node.output[0] = "true"
            graph.initializer.append(onnx.numpy_helper.from_array(np.float32(factor), "factor"))
            graph.node.append(onnx.helper.make_node("Mul", ["true", "factor"], [value]))
        outputs = onnxruntime.InferenceSession(proto.SerializeToString()).run(names, feeds)
        return RunResult(dict(zip(names, outputs, strict=True)), None, [])

    original = run(subject.copy(subject.outputs), feeds)
    original = original._replace(outputs=original.outputs | (instead or {}))
    matches = TOLERANCE.compare_all(original.outputs, references.run(feeds))
    errors = {name: match.error for name, match in matches.items() if not match.good}
    assert errors
    found = FaultSearch(
        subject, references, TOLERANCE, feeds, original, errors, run
    ).first_difference()
    return found and (found.node, found.cause)


CHAIN = """(float[4, 8] x) => (float[4, 8] y) <float many = {40}> {
    a = Sin(x)  b = Cos(a)  c = Tanh(b)  d = Mul(c, many)  y = Exp(d)
}"""


def test_a_node_that_only_amplifies_an_error_is_not_blamed(model, judge):
    assert first_difference(*judge(model(CHAIN)), "b", 1.0005) == ("/b/Cos", "node")


def test_a_fault_that_needs_fusion_is_found_by_cutting(model, judge):
    found = first_difference(*judge(model(CHAIN)), "c", 1.1, unless_shown="b")
    assert found == ("/c/Tanh", "fusion")


def test_a_near_tie_is_told_from_a_fault(model, judge):
    path = model("(float[2] x) => (int64[1] y) { a = Abs(x)  y = ArgMax(a) }")
    feeds = {"x": np.float32([1, 1.000001])}
    assert first_difference(*judge(path), "a", [1.00001, 1], feeds=feeds) == ("/y/ArgMax", "tie")


def test_a_tie_does_not_excuse_a_greater_fault_that_went_away(model, judge):
    subject, references = judge(model("(float[3] x) => (float[3] y) { a = Abs(x)  y = Floor(a) }"))
    search = subject, references, "a", 1.00001, None, {"x": np.float32([0.999999, 30, 40])}
    assert first_difference(*search) == ("/y/Floor", "tie")
    assert first_difference(*search, instead={"y": np.float32([9, 9, 9])}) is None


def test_a_fault_before_an_argmax_is_no_tie(model, judge):
    path = model("(float[2] x) => (int64[1] y) { a = Abs(x)  y = ArgMax(a) }")
    feeds = {"x": np.float32([1, 1.000001])}
    assert first_difference(*judge(path), "a", [1.01, 1], feeds=feeds) == ("/a/Abs", "node")


def test_the_search_reads_external_weights(model, judge):
    path = model(
        "(float[4, 8] x) => (float[4, 999] y) { a = MatMul(x, w)  y = Sin(a) }", w=(8, 999)
    )
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin")
    assert first_difference(*judge(path), "a", 2) == ("/a/MatMul", "node")


def test_float32_settles_an_overflow_in_the_reference(model, judge):
    path = model(
        "(float16[2] x) => (float16[2] y) { big = Mul(x, w)  y = Div(big, w) }", w=np.float16(500)
    )
    _, references = judge(path)
    feeds = {"x": np.float16([300, 2])}
    overflowed = {"y": np.float16([np.inf, 2])}
    for actual, good in ((feeds["x"], True), (np.float16([200, 2]), False)):
        disputed = TOLERANCE.compare_all({"y": actual}, overflowed)
        assert references.settle(TOLERANCE, {"y": actual}, disputed, feeds, {})["y"].good == good
    assert list(references.run(feeds, oracle=oracles.WIDENED)["y"]) == [300, 2]


@pytest.mark.parametrize("kind", ["uint8", "int8"])
def test_the_reference_does_not_saturate_products_of_bytes(model, judge, kind):
    path = model(
        f"""({kind}[2, 64] x) => (int32[2, 3] y, {kind}[2, 3] q) {{
            y = MatMulInteger(x, w)  q = QLinearMatMul(x, one, zero, w, one, none, step, zero)
        }}""",
        w=(weights := np.tile(np.int8([127, 100, 5]), (64, 1))),
        one=np.float32(1),
        step=np.float32(2**14),
        zero=np.zeros((), kind),
        none=np.int8(0),
    )
    _, references = judge(path)
    feeds = {"x": np.full((2, 64), np.iinfo(kind).max, kind)}
    assert not references.choose(feeds)
    outputs, exact = references.run(feeds), feeds["x"].astype(np.int32) @ weights
    np.testing.assert_array_equal(outputs["y"], exact)
    np.testing.assert_array_equal(outputs["q"], np.rint(exact / 2**14).astype(kind), strict=True)


def test_made_up_inputs_vary_within_what_the_model_takes(model, judge):
    path = model(
        """(int64[1, 64] ids, int64[1, 64] mask, float[8] x) => (float[1, 64, 8] y) {
            rows = Gather(table, ids)  root = Sqrt(x)  y = Add(rows, root)
        }""",
        table=(50, 8),
    )
    subject, references = judge(path)
    ones = np.ones((1, 64), np.int64)
    plain = {"ids": ones, "mask": ones, "x": np.zeros(8, np.float32)}
    cases, notes = make_cases(subject, plain, list(plain), references, TOLERANCE)
    assert len(cases) > 1 and not notes
    for case in cases:
        assert len(np.unique(case.feeds["ids"])) > 25 and case.feeds["ids"].max() < 50
        assert set(np.unique(case.feeds["mask"])) <= {0, 1}
        assert np.isfinite(case.expected["y"]).all()


def test_a_setting_gets_the_value_that_the_model_looks_for(model, judge):
    path = model("(int64 rate) => (bool y) <int64 usual = {16000}> { y = Equal(rate, usual) }")
    subject, plain = judge(path)[0], {"rate": np.ones((), np.int64)}
    assert with_settings(subject, plain, ["rate"]) == {"rate": 16000}
    assert with_settings(subject, plain, []) == {"rate": 1}


def test_inputs_that_prove_little_are_pointed_out(model, judge):
    subject, references = judge(model("(float[4, 8] x) => (float[4, 8] y) { y = Sub(x, x) }"))
    [note] = make_cases(subject, X, ["x"], references, TOLERANCE)[1]
    assert "give real ones" in note
