"""What `anygpu export` refuses, and what it makes of names and of a folder that has files."""

import subprocess

import numpy as np
import onnx
import pytest

import anygpu
from anygpu.export import names, project, shaders
from tests.export import small
from tests.export.driving import Driver, Failure, built, export

FLOOR = "--profile=floor"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[3] x) => (float[3] y) { [mine] y = com.example.Odd(x) }", r"'mine' \(Odd\)"),
        ("(string[3] x) => (string[3] y) { y = Identity(x) }", "only tensors of numbers"),
        (
            "(float[3] x) => (float[3] y) { [text] t = Cast<to = 8>(x) y = Cast<to = 1>(t) }",
            r"'text' \(Cast\)",
        ),
        (
            '(float[1, 1, 2, 2] x, float[4] s) => (float[a, b, c, d] y) { y = Resize(x, "", s) }',
            "the elements of 's'",
        ),
    ],
)
def test_what_needs_the_cpu_is_refused_by_name(tmp_path, text, message):
    model = onnx.load(path := small.saved(tmp_path, "model", text))
    model.opset_import.add(domain="com.example", version=1)
    onnx.save(model, path)
    with pytest.raises(anygpu.UnsupportedError, match=message):
        export(tmp_path / "out", path, FLOOR)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--size=m=1..4", "no size or input 'm'"),
        ("--size=n=5..4", "is empty"),
        ("--size=n=1..9999999999", "at most"),
        ("--size=x=1..4x25", "fixed at 24"),
        ("--carry=z=x", "no output matches"),
        ("--carry=best=x", "which must be float32"),
        ("--picture=x=rgb8", "not a picture"),
        ("--picture=x=yuv", "takes one of"),
        ("--mean=0.5", "only to what --picture names"),
        ("--profile=best", "takes one of"),
        ("--build=amiga", "takes one of"),
    ],
)
def test_a_bad_option(tmp_path, option, message):
    with pytest.raises(anygpu.InputError, match=message):
        export(tmp_path / "out", small.saved(tmp_path, "layer"), option)


def test_sizes_that_must_add_up_are_found(tmp_path):
    text = """(float[a] x, float[b] y, float[c] z) => (float[c] sum) {
        both = Concat<axis = 0>(x, y)
        sum = Add(both, z) }"""
    with Driver(built(export(tmp_path, small.saved(tmp_path, "sum", text), FLOOR))) as driver:
        x, y, z = map(small.numbers, (1234, 777, 2011))
        result = driver.open().run({"x": x, "y": y, "z": z}, {"sum": np.float32})["sum"]
    np.testing.assert_array_equal(result, np.concatenate([x, y]) + z)


def test_sizes_that_are_declared_apart_may_be_broadcast(tmp_path):
    model = small.saved(
        tmp_path, "sum", "(float[a] x, float[b] y) => (float[c] z) { z = Add(x, y) }"
    )
    with Driver(
        built(export(tmp_path, model, FLOOR, "--size=a=1..500", "--size=b=1..9"))
    ) as driver:
        session = driver.open()
        for x, y in (map(small.numbers, sizes) for sizes in [(7, 7), (400, 1), (1, 9), (1, 1)]):
            np.testing.assert_array_equal(
                session.run({"x": x, "y": y}, {"z": np.float32})["z"], x + y
            )
        with pytest.raises(Failure, match=r"BAD_SIZE: .* do not broadcast"):
            session.run({"x": small.numbers(3), "y": small.numbers(4)}, {"z": np.float32})


def test_it_says_when_it_has_no_dxil(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(shaders, "has_dxc", lambda: False)
    export(tmp_path, small.saved(tmp_path, "total"), "--size=n=4")
    assert "not for Direct3D 12: DXC" in capsys.readouterr().err


def test_anothers_file_is_never_replaced(tmp_path):
    (theirs := tmp_path / "CMakeLists.txt").write_text("project(mine)")
    with pytest.raises(anygpu.InputError, match="was not written by anygpu export"):
        export(tmp_path, small.saved(tmp_path, "total"), FLOOR)
    assert theirs.read_text() == "project(mine)" and not project.models_in(tmp_path)


@pytest.mark.parametrize(
    ("file", "name"),
    [
        *[("a/up-scaler.v2.onnx", "up_scaler_v2"), ("3d.onnx", "model_3d"), ("模型.onnx", "model")],
        *[("string.onnx", "model_string"), ("AnyGpu.onnx", "model_AnyGpu"), ("é.onnx", "e")],
    ],
)
def test_a_files_name_becomes_an_identifier(file, name):
    assert names.name_of(file) == name == names.name_of(f"{name}.c")


def test_a_models_names_stay_text(tmp_path):
    hostile = '"; */ ??/ \\ %n\n#error ü 😀' + " long" * 40
    model = onnx.load(path := small.saved(tmp_path, "lookup"))
    (node,) = model.graph.node
    node.name = node.input[1] = model.graph.input[0].name = hostile
    onnx.save(model, path)
    with Driver(built(export(tmp_path, path, FLOOR))) as driver:
        session = driver.open()
        result = session.run({hostile: np.array([2])}, {"y": np.float32})["y"]
    np.testing.assert_array_equal(result, small.WEIGHTS[[2]])
    for command in (["gcc", "-std=c99", "-xc"], ["g++", "-xc++"]):
        subprocess.run(
            [*command, "-fsyntax-only", "-Wall", "-Werror", tmp_path / "lookup.h"], check=True
        )
    assert (
        r"\u0022; */ ??/ \u005c %n\u000a#error \u00fc \ud83d\ude00"
        in (tmp_path / "lookup.cs").read_text()
    )
