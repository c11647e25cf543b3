"""A model's names are only ever data: no code, path or markup is made of them."""

import builtins
import zipfile
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import onnx
from onnx import TensorProto, helper

import anygpu
from anygpu.runtime.plan import LoadedPlan

MARK = "Zq9"
X, ROWS = np.arange(12, dtype=np.float32).reshape(4, 3), np.int64([3, 1])


def name(stem):
    return f"../{stem}{MARK} */ #error\n\"'); {{0}} %s [/red] <b> \x1b[2J\0\u202e"


def hostile():
    nodes = [
        helper.make_node("Gather", [name("x"), name("i")], [name("rows")], name("pick")),
        helper.make_node("Neg", [name("rows")], [name("y")], name("negate")),
    ]
    inputs = [
        helper.make_tensor_value_info(name("x"), TensorProto.FLOAT, [name("n"), name("m")]),
        helper.make_tensor_value_info(name("i"), TensorProto.INT64, [name("k")]),
    ]
    output = helper.make_tensor_value_info(name("y"), TensorProto.FLOAT, [name("k"), name("m")])
    graph = helper.make_graph(nodes, name("graph"), inputs, [output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    helper.set_model_props(model, {name("key"): name("value")})
    return model


def test_names_reach_no_shader_and_no_generated_python(device, monkeypatch):
    shaders, programs, create, execute = [], [], LoadedPlan.__init__, exec

    def noting_shaders(plan, *arguments):
        create(plan, *arguments)
        shaders.extend(plan.shaders)

    def noting_programs(code, *scopes, **options):
        programs.append(str(code))
        return execute(code, *scopes, **options)

    session = anygpu.Session(hostile(), device, fallback=False)
    monkeypatch.setattr(LoadedPlan, "__init__", noting_shaders)
    monkeypatch.setattr(builtins, "exec", noting_programs)
    outputs = session.run({name("x"): X, name("i"): ROWS})
    np.testing.assert_array_equal(outputs[name("y")], -X[ROWS])
    assert shaders
    assert not any(MARK in text for text in (*programs, *(shader.source for shader in shaders)))


def test_names_reach_no_path_and_no_terminal(cli):
    onnx.save(hostile(), "model.onnx")
    for stem, array in {"x": X, "good": ROWS, "bad": ROWS + 1}.items():
        np.save(stem, array)
    good, bad = (
        cli("run", "model.onnx", "x.npy", rows, "-o", "y.npz", "--device", "vulkan")
        for rows in ("good.npy", "bad.npy")
    )
    assert (good.status, bad.status) == (0, 1)
    for shown in (good.out + good.err, bad.err):
        assert "[/red] <b> \\x1b[2J\\x00\\u202e" in shown
        assert shown.replace("\n", "").isprintable()

    assert not [path for path in Path("..").rglob("*") if MARK in path.name]
    with zipfile.ZipFile("y.npz") as archive:
        (member,) = archive.namelist()
    assert Path(member).name == member
    with np.load("y.npz") as arrays:
        np.testing.assert_equal({unquote(k): y for k, y in arrays.items()}, {name("y"): -X[ROWS]})
