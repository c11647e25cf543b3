"""Files that are no model, and models whose structure is wrong."""

import gzip
import io
import os
import pickle
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import anygpu
from anygpu import limits
from tests.inputs.models import function, parse

X = np.float32([1, 2])
HEAD = "g (float[2] x) => (float[2] y)"
GOOD = parse(HEAD + "<float[2] w = {3, 4}> { y = Add(x, w) }")
BYTES = GOOD.SerializeToString()


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("model.onnx", BYTES)
    return file.getvalue()


def tarred():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.onnx"))
    return file.getvalue()


IMPOSTORS = {
    "is empty": b"",
    "a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\r\noid sha256:0\r\n",
    "a web page": b"\n<!DOCTYPE html><html>Not found</html>",
    "a zip archive": zipped(),
    "a tar archive": tarred(),
    "gzip": gzip.compress(BYTES),
    "a Python pickle": pickle.dumps({"weights": [1.0]}),
    "a safetensors file": (8).to_bytes(8, "little") + b'{"a":{}}',
    "ONNX Runtime's own format": b"\x14\0\0\0ORTM" + bytes(40),
    "a GGUF file": b"GGUF\x03\0\0\0",
    "a download that never finished": bytes(4096),
    "it is text": b"Entry not found",
    "truncated or damaged": BYTES[:40],
}


@pytest.mark.parametrize("kind", IMPOSTORS)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, kind):
    (path := tmp_path / "given.onnx").write_bytes(IMPOSTORS[kind])
    with pytest.raises(anygpu.ModelError, match=f"given.onnx.*{kind}"):
        anygpu.Session(path, "cpu")
    with pytest.raises(anygpu.ModelError, match=kind):
        anygpu.Session(IMPOSTORS[kind], "cpu")


def test_a_file_that_ends_anywhere_is_truncated():
    whole = helper.make_model(GOOD.graph, opset_imports=GOOD.opset_import[:1]).SerializeToString()
    for length in range(1, len(whole)):
        with pytest.raises(anygpu.ModelError, match="truncated"):
            anygpu.Session(whole[:length], "cpu")


def test_paths_that_are_no_file(tmp_path):
    faults = {tmp_path: "a folder", tmp_path / "absent": "does not exist", "a\0b": "cannot read"}
    for path, fault in {**faults, os.devnull: "a device|is empty"}.items():
        with pytest.raises(anygpu.ModelError, match=fault):
            anygpu.Session(path, "cpu")


def test_a_file_beyond_the_formats_size(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_FILE_BYTES", len(BYTES) - 1)
    (path := tmp_path / "large.onnx").write_bytes(BYTES)
    with pytest.raises(anygpu.ModelError, match="less than 2 GiB"):
        anygpu.Session(path, "cpu")


def edited(edit, model=GOOD):
    edit(model := onnx.load_from_string(model.SerializeToString()))
    return model


def with_weight(**fields):
    tensor = TensorProto(**{"name": "w", "data_type": TensorProto.FLOAT, "dims": [2], **fields})
    return edited(lambda model: model.graph.initializer[0].CopyFrom(tensor))


def branching(then):
    return parse(
        "g (float[2] x, bool c) => (float[2] y) { [choice] y = If(c) <then_branch = t () => "
        f"(float[2] p) {{ {then} }}, else_branch = e () => (float[2] q) {{ q = Neg(x) }}> }}"
    )


def calling(*functions):
    return parse(HEAD + "{ y = own.f0(x) }\n" + "".join(functions))


def doubling(depth):
    twice = (function(f"f{n}", f"t = own.f{n + 1}(a) b = own.f{n + 1}(t)") for n in range(depth))
    return calling(*twice, function(f"f{depth}", "b = Neg(a)"))


def chained(depth, body="b = own.f{}(a)"):
    calls = (function(f"f{n}", body.replace("{}", str(n + 1))) for n in range(depth - 1))
    return calling(*calls, function(f"f{depth - 1}", "b = Neg(a)"))


def nested(depth):
    """Built in place, since copying a message parses it."""
    model = parse("g (float[2] x, bool c) => (float[2] y0) { y0 = Neg(x) }")
    graph = model.graph
    graph.ClearField("node")
    for n in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{n}"])
        other, graph = (
            node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            for name in ("else_branch", "then_branch")
        )
        other.node.add(op_type="Abs", input=["x"], output=[f"z{n}"])
        other.output.add(name=f"z{n}")
        graph.output.add(name=f"y{n + 1}")
    graph.node.add(op_type="Neg", input=["x"], output=[f"y{depth}"])
    return model


IN_A_BRANCH = """c = Constant <value = bool {1}> () b = If(c) <
    then_branch = t () => (p) { p = own.f{}(a) }, else_branch = e () => (q) { q = Abs(a) }>"""
INVALID = [
    ("cycle, through node 'a', node 'b'", parse(HEAD + "{ [a] t = Abs(y) [b] y = Abs(t) }")),
    ("cycle, through node 'choice'", branching("p = Abs(y)")),
    ("cycle, through the node that computes 'p'", branching("p = Abs(p)")),
    ("function 'f0' calls itself", calling(function("f0", "b = own.f0(a)"))),
    ("calls itself", calling(function("f0", "b = own.f1(a)"), function("f1", "b = own.f0(a)"))),
    ("node 'n' reads 'z', which nothing computes", parse(HEAD + "{ [n] y = Abs(z) }")),
    ("reads 'z', which nothing computes", branching("p = Abs(z)")),
    ("reads 'x', which nothing computes", calling(function("f0", "b = Abs(x)"))),
    ("nothing computes the output 'y'", parse(HEAD + "{ z = Abs(x) }")),
    ("'y' is defined twice", parse(HEAD + "{ y = Abs(x) y = Neg(x) }")),
    ("'x' is defined twice", parse(HEAD + "{ x = Abs(y) y = Neg(x) }")),
    ("two inputs named 'x'", parse("g (float[2] x, float[2] x) => (float[2] y) { y = Abs(x) }")),
    ("two attributes named 'alpha'", parse(HEAD + "{ y = Elu <alpha = 1.0, alpha = 2.0> (x) }")),
    ("no opset for the domain 'other'", parse(HEAD + "{ y = other.Abs(x) }")),
    ("unknown opset 9000 of ai.onnx", parse(HEAD + "{ y = Abs(x) }", opset=9000)),
    ("unknown opset 0 of ai.onnx", parse(HEAD + "{ y = Abs(x) }", opset=0)),
    ("'body' .* must be of type GRAPH", parse(HEAD + "{ y = Loop <body = 1> (x) }")),
    (r"'w' has 7 bytes, but FLOAT\[2\] needs 8", with_weight(raw_data=bytes(7))),
    (r"'w' has 0 items, but FLOAT\[2\] needs 2", with_weight()),
    ("'w' is of type FLOAT, but has int64_data", with_weight(int64_data=[1, 2])),
    ("'w' has 1 bytes", with_weight(data_type=TensorProto.INT4, dims=[4], raw_data=b"1")),
    (r"'w' has the impossible shape \[-1\]", with_weight(dims=[-1], raw_data=bytes(8))),
    ("'w' has the impossible shape", with_weight(dims=[2**40, 2**40, 0])),
    ("'w' has the unknown type 99", with_weight(data_type=99)),
    ("'w' has 33 axes, but the limit is 32", with_weight(dims=[1] * 33, float_data=[1])),
    ("is not UTF-8", BYTES.replace(b"Add", b"A\xffd")),
    ("more than 1,000,000 nodes once its functions are inlined", doubling(60)),
    ("call each other over 100 deep", chained(limits.MOST_CALL_DEPTH + 1)),
    ("nested more than 30 deep", nested(limits.MOST_NESTING + 1)),
    ("nested more than 30 deep", nested(50).SerializeToString()),
    ("nested more than 30 deep", chained(limits.MOST_NESTING + 2, IN_A_BRANCH)),
]


@pytest.mark.parametrize(("fault", "model"), INVALID, ids=[fault for fault, _ in INVALID])
def test_an_invalid_model_is_refused_as_it_is_loaded(fault, model, caplog):
    with pytest.raises(anygpu.ModelError, match=fault):
        anygpu.Session(model, "cpu")
    assert not caplog.records  # a library's warnings would quote names as they are


def test_models_at_the_limits_run(where):
    deepest = anygpu.Session(nested(limits.MOST_NESTING).SerializeToString(), where)
    np.testing.assert_array_equal(deepest.run({"x": X, "c": True})["y0"], -X)
    longest = anygpu.Session(chained(limits.MOST_CALL_DEPTH), where)
    np.testing.assert_array_equal(longest.run({"x": X})["y"], -X)


def test_nodes_may_be_in_any_order_and_have_names_in_any_encoding(where):
    model = parse(HEAD + "{ [NAME] y = Neg(t) t = Add(x, x) }")
    helper.set_model_props(model, {"author": "NAME"})
    session = anygpu.Session(model.SerializeToString().replace(b"NAME", b"Ren\xe9"), where)
    np.testing.assert_array_equal(session.run({"x": X})["y"], -2 * X)
    assert session.metadata == {"author": "Ren\\xe9"}


def test_sparse_weights_are_named():
    values, places = (numpy_helper.from_array(x, "w") for x in (X[:1], np.int64([1])))
    sparse = helper.make_sparse_tensor(values, places, [2])
    model = edited(lambda model: model.graph.sparse_initializer.append(sparse))
    with pytest.raises(anygpu.UnsupportedError, match="the sparse weights 'w'"):
        anygpu.Session(model, "cpu")


@pytest.mark.parametrize(
    ("node", "error", "message"),
    [
        ("Levitate(x)", anygpu.UnsupportedError, r"\(Levitate\) cannot run.*not implemented"),
        ("own.Relu(x)", anygpu.UnsupportedError, r"\(Relu\) cannot run.*not implemented"),
        ("Relu <slope = 2> (x)", anygpu.UnsupportedError, "attribute 'slope' is not implemented"),
        (
            'Elu <alpha = "1"> (x)',
            anygpu.ModelError,
            "'alpha' must be of type FLOAT, but is STRING",
        ),
        ("Softmax <axis = 0.5> (x)", anygpu.ModelError, "'axis' must be of type INT"),
        ("Transpose <perm = 0> (x)", anygpu.ModelError, "'perm' must be of type INTS"),
        ("Softmax <axis = 7> (x)", anygpu.InputError, "axis 7 is out of range"),
        ("Concat(x, x)", anygpu.ModelError, "missing a required.* argument: 'axis'"),
    ],
)
def test_a_node_that_is_unknown_or_wrong_is_named(where, node, error, message):
    session = anygpu.Session(parse(f"{HEAD} {{ [culprit] y = {node} }}"), where)
    with pytest.raises(error, match=f"'culprit'.*{message}"):
        session.run({"x": X})


@pytest.mark.parametrize(
    "command", ["run -o y.npy", "bench", "profile", "tune", "qualify", "precompile -o shaders"]
)
def test_each_command_names_a_file_that_is_no_model(cli, command):
    Path("model.onnx").write_bytes(IMPOSTORS["a Git LFS pointer"])
    result = cli(*command.split(), "model.onnx")
    assert result.status == 1
    assert result.err.startswith(
        "error: the model model.onnx is not an ONNX model: it is a Git LFS"
    )
