"""`Session`: loading, inputs, fallback and the report."""

import warnings

import numpy as np
import onnx
import onnx.parser
import pytest

import anygpu
from anygpu.runtime.device import choice
from anygpu.session.cpu import provider
from tests import masks
from tests.checking import assert_close, random


def model(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> {text}')


SIMPLE = model("g (float[n, 3] x) => (float[n, 3] y, float[n, 3] a) { a = Abs(x) y = Neg(a) }")
# Sequences are the CPU provider's business.
MIXED = model(
    """g (float[n, 3] x) => (float[n, 3] y) {
        a = Abs(x)
        [pack] s = SequenceConstruct(a, x)
        [join] b = ConcatFromSequence<axis = 0>(s)
        y = Neg(b)
    }"""
)
DOUBLE = model("g (double[n] x) => (double[n] y) { a = Neg(x) [growth] y = Sin(a) }")


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.delenv("ANYGPU_DEVICE", raising=False)
    monkeypatch.setattr(choice, "adapters", list)


@pytest.fixture
def no_onnxruntime(monkeypatch):
    monkeypatch.setattr(provider, "onnxruntime", lambda: None)


def run_twice(make, inputs):
    """The session, its outputs, and every warning from its making to its second run."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session = make()
        session.run(inputs)
        outputs = session.run(inputs)
    return session, outputs, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("form", ["proto", "bytes", "path"])
def test_outputs_come_in_order_with_a_report(device, tmp_path, form):
    onnx.save(SIMPLE, path := tmp_path / "mödel 模型.onnx")
    source = {"proto": SIMPLE, "bytes": SIMPLE.SerializeToString(), "path": path}[form]
    x = random(4, 3)
    session, outputs, caught = run_twice(
        lambda: anygpu.Session(source, device, fallback=False), {"x": x}
    )
    assert list(outputs) == ["y", "a"] and not caught
    assert_close(outputs["y"], -abs(x))
    report = session.report()
    assert (report.device, report.fallbacks) == (device.info.id, [])
    assert {node for dispatch in report.dispatches for node in dispatch.nodes} == {"Abs_0", "Neg_1"}


def test_new_sizes_compile_nothing(device):
    session = anygpu.Session(SIMPLE, device, fallback=False)
    session.run({"x": random(1, 3)})
    before = session.report().compilations
    for rows in (100, 101, 99, 0):
        assert_close(session.run({"x": (x := random(rows, 3))})["a"], abs(x))
    assert session.report().compilations == before > 0


def test_a_name_shared_by_two_sizes_is_only_a_hint(device):
    session = anygpu.Session(
        model("g (float[n, n] x) => (float[a, b] y) { y = Transpose(x) }"), device
    )
    for shape in ((4, 4), (2, 5), (3, 3)):
        assert_close(session.run({"x": (x := random(*shape))})["y"], x.T)


def test_results_belong_to_the_caller(device):
    session = anygpu.Session(
        model("g (float[3] x) => (float[3] x, float[3] y) { y = Neg(x) }"), device
    )
    first = session.run({"x": (x := random(3))})
    session.run({"x": x * 2})
    assert first["x"] is not x
    assert_close(first["y"], -x)


def test_weights_that_are_listed_as_inputs_may_be_fed(device):
    old = model("g (float[2] x, float[2] w = {1, 2}) => (float[2] y) { y = Add(x, w) }")
    session = anygpu.Session(old, device, fallback=False)
    assert [info.name for info in session.inputs] == ["x"]
    assert session.run({"x": [1, 1]})["y"].tolist() == [2, 3]
    assert session.run({"x": [1, 1], "w": [5, 5]})["y"].tolist() == [6, 6]


def test_unsupported_nodes_run_on_the_cpu_with_one_warning(device):
    x = random(2, 3)
    session, outputs, caught = run_twice(lambda: anygpu.Session(MIXED, device), {"x": x})
    assert_close(outputs["y"], -np.concatenate([abs(x), x]))
    assert len(caught) == 1 and "SequenceConstruct" in caught[0]
    report = session.report()
    assert (report.fallbacks[0].node, report.fallbacks[0].op) == ("pack", "SequenceConstruct")
    assert len(report.fallbacks) == len(report.dispatches) == 2


def test_without_fallback_they_are_an_error(device):
    with pytest.raises(anygpu.UnsupportedError, match="pack"):
        anygpu.Session(MIXED, device, fallback=False)
    with pytest.raises(anygpu.UnsupportedError, match=r"growth|float64"):
        anygpu.Session(DOUBLE, masks.opened("floor"), fallback=False).run({"x": np.ones(3)})


def test_without_onnxruntime_numpy_takes_such_nodes(device, no_onnxruntime):
    floor = masks.opened("floor")
    session, outputs, caught = run_twice(lambda: anygpu.Session(DOUBLE, floor), {"x": np.ones(3)})
    assert_close(outputs["y"], np.sin(-np.ones(3)))
    assert len(caught) == 1 and "growth" in [f.node for f in session.report().fallbacks]
    with pytest.raises(anygpu.UnsupportedError, match=r"pack.*not installed"):
        anygpu.Session(MIXED, device).run({"x": random(2, 3)})


@pytest.mark.parametrize("has_onnxruntime", [True, False])
def test_with_no_gpu_the_cpu_runs_with_one_warning(no_gpu, request, has_onnxruntime):
    if not has_onnxruntime:
        request.getfixturevalue("no_onnxruntime")
    session, outputs, caught = run_twice(lambda: anygpu.Session(SIMPLE), {"x": (x := random(2, 3))})
    assert_close(outputs["y"], -abs(x))
    assert len(caught) == 1 and "no GPU" in caught[0]
    assert session.report().device == "cpu" and len(session.report().fallbacks) == 2
    with pytest.raises(anygpu.UnsupportedError, match="no GPU"):
        anygpu.Session(SIMPLE, fallback=False)


def test_asking_for_the_cpu_is_no_fallback():
    session, _, caught = run_twice(lambda: anygpu.Session(SIMPLE, "cpu"), {"x": random(2, 3)})
    assert not caught and not session.report().fallbacks


@pytest.mark.parametrize("spec", ["vulkan", "cpu"])
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "input 'x' is missing"),
        ({"z": 1}, r"no input 'z'.*\['x'\]"),
        ({"x": np.zeros((2, 3))}, "must be float32, but is float64"),
        ({"x": random(2, 4)}, r"shape \[n, 3\], but has \[2, 4\]"),
        ({"x": [[1], [2, 3]]}, "not an array"),
        (random(2, 3), "expected a dict"),
    ],
)
def test_wrong_inputs_are_named(spec, inputs, message):
    with pytest.raises(anygpu.InputError, match=message):
        anygpu.Session(SIMPLE, spec).run(inputs)


def test_sizes_that_a_node_cannot_take_name_the_node(device):
    pair = model("g (float[n] a, float[m] b) => (float[n] y) { [plus] y = Add(a, b) }")
    session = anygpu.Session(pair, device)
    session.run({"a": random(3), "b": random(3)})
    with pytest.raises(anygpu.InputError, match=r"'plus'.*do not broadcast"):
        session.run({"a": random(3), "b": random(4)})
    assert session.run({"a": random(3), "b": random(1)})["y"].shape == (3,)


DAMAGED = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "not an ONNX model": b"<!DOCTYPE html><html>Not found</html>",
    "truncated": SIMPLE.SerializeToString()[:40],
    "nothing computes": model("g (float[1] x) => (float[1] y) { y = Abs(z) }").SerializeToString(),
    "cycle": model("g (float[1] x) => (float[1] y) { a = Abs(y) y = Abs(a) }").SerializeToString(),
}


@pytest.mark.parametrize("fault", DAMAGED)
def test_a_damaged_model_is_named_with_its_fault(tmp_path, fault):
    (path := tmp_path / "broken.onnx").write_bytes(DAMAGED[fault])
    with pytest.raises(anygpu.ModelError, match=f"broken.onnx.*{fault}"):
        anygpu.Session(path, "cpu")


def test_external_weights(device, tmp_path):
    proto = model("g (float[300] x) => (float[300] y) { y = Add(x, w) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(w := random(300), "w"))
    onnx.save(proto, path := tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    assert_close(anygpu.Session(path, device).run({"x": w})["y"], 2 * w)

    with pytest.raises(anygpu.ModelError, match="by its path"):
        anygpu.Session(path.read_bytes(), device)
    proto.graph.initializer[0].external_data[0].value = "../m.data"
    (inner := tmp_path / "inner").mkdir()
    (inner / "m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(anygpu.ModelError, match="outside its folder"):
        anygpu.Session(inner / "m.onnx", device)
    (inner / "m.onnx").write_bytes(path.read_bytes())
    with pytest.raises(anygpu.ModelError, match=r"m\.data.*does not exist"):
        anygpu.Session(inner / "m.onnx", device)


def test_the_cpu_does_not_saturate_integer_products():
    """254 × 127, twice, is beyond the 16 bits that some processors' instructions add in."""
    weights = ", ".join(["127"] * 256)
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (uint8[16, 16] x) => (uint8[16, 16] y) '
        f"<int8[16, 16] w = {{{weights}}}, float one = {{1}}, float step = {{4064}}, "
        "uint8 zero = {0}, int8 middle = {0}> {"
        "a = DequantizeLinear(x, one, zero) b = DequantizeLinear(w, one, middle) "
        "c = MatMul(a, b) y = QuantizeLinear(c, step, zero) }"
    )
    y = anygpu.Session(model, "cpu").run({"x": np.full((16, 16), 254, np.uint8)})["y"]
    assert (y == 127).all()


def test_the_cpu_running_out_of_memory_says_so():
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (int64[1] n) => (float[m] y) '
        "{ y = ConstantOfShape(n) }"
    )
    with pytest.raises(anygpu.OutOfMemoryError, match="out of memory"):
        anygpu.Session(model, "cpu").run({"n": [2**56]})
