"""What a model says about itself, fixed sizes, and models on the Hub."""

import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import anygpu
from tests.images.models import PHOTO, UPSCALER, parse
from tests.models import zoo

PAIR = parse("(float[n, length] a, float[?, 2] b) => (float[n, length] y)", "y = Neg(a)")


def test_kinds_and_types():
    scores = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(1, []))
    inputs = [
        helper.make_tensor_value_info("photo", TensorProto.UINT8, ["n", 8, 8, 3], "A photo"),
        helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 1]),
        helper.make_value_info("counts", scores),
    ]
    outputs = [helper.make_value_info("y", helper.make_sequence_type_proto(scores))]
    node = helper.make_node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", classlabels_strings=["a"])
    model = helper.make_model(
        helper.make_graph([node], "scorer", inputs, outputs),
        opset_imports=[helper.make_opsetid("ai.onnx.ml", 1)],
        producer_name="maker",
        producer_version="2",
        model_version=7,
        doc_string="Scores things",
    )
    session = anygpu.Session(model, "cpu")
    assert session.info == anygpu.ModelInfo(
        "scorer", "Scores things", "maker 2", "", 7, {"ai.onnx.ml": 1}
    )
    assert [(x.kind, x.type, x.description) for x in (*session.inputs, *session.outputs)] == [
        ("image", "tensor(uint8)", "A photo"),
        ("tensor", "tensor(float)", ""),
        ("map", "map(string,tensor(float))", ""),
        ("sequence", "seq(map(string,tensor(float)))", ""),
    ]


@pytest.mark.parametrize("where", ["vulkan", "cpu"])
def test_fixed_sizes_describe_check_and_resize(where):
    session = anygpu.Session(PAIR, where, sizes={"length": 5}, batch=3)
    assert [x.shape for x in (*session.inputs, *session.outputs)] == [(3, 5), (3, 2), (3, 5)]
    assert PAIR.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "n"
    a, b = np.ones((3, 5), np.float32), np.ones((3, 2), np.float32)
    np.testing.assert_array_equal(session.run({"a": a, "b": b})["y"], -a)
    with pytest.raises(anygpu.InputError, match=r"must have shape \[3, 5\]"):
        session.run({"a": b, "b": b})
    small = anygpu.Session(UPSCALER, where, sizes={"height": 6, "width": 9})
    assert small.run({"image": PHOTO})["upscaled"].shape == (1, 3, 12, 18)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (PAIR, {"sizes": {"width": 5}}, r"no size 'width'; they have \['n', 'length'\]"),
        (PAIR, {"sizes": {"n": 2.5}}, "the size 'n' must be a whole number"),
        (PAIR, {"sizes": {"n": 2}, "batch": 3}, "batch is 3, but sizes makes 'n' 2"),
        (parse("(float[1, 2] x) => (float[1, 2] y)", "y = Neg(x)"), {"batch": 4}, "fixed at 1"),
        (PAIR, {"images": {"photo": anygpu.ImageFormat()}}, "images names 'photo'"),
        (PAIR, {"images": {"a": anygpu.ImageFormat()}}, "which is not a picture"),
    ],
)
def test_arguments_that_do_not_fit(model, arguments, message):
    with pytest.raises(anygpu.InputError, match=message):
        anygpu.Session(model, "cpu", **arguments)


@pytest.mark.models
def test_a_model_from_the_hub():
    repository, revision = zoo.MINILM
    session = anygpu.Session(f"hf://{repository}@{revision}/onnx/model_quantized.onnx", "cpu")
    assert session.outputs[0].shape[-1] == 384
    with pytest.raises(anygpu.ModelError, match=f"cannot download hf://{repository}/absent.onnx"):
        anygpu.Session(f"hf://{repository}/absent.onnx")


def test_external_weights_come_from_the_models_commit(tmp_path, monkeypatch):
    import huggingface_hub

    remote, cache, asked = tmp_path / "remote", tmp_path / "snapshots" / "c0ffee", []
    (remote / "onnx").mkdir(parents=True)
    onnx.save(
        onnx.load(UPSCALER), remote / "onnx/m.onnx", save_as_external_data=True, location="m.bin"
    )

    def download(repository, name, revision):
        asked.append((repository, name, revision))
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        return str((remote / name).rename(cache / name))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    session = anygpu.Session("hf://a/b/onnx/m.onnx", "cpu", batch=1)
    assert asked == [("a/b", "onnx/m.onnx", None), ("a/b", "onnx/m.bin", "c0ffee")]
    expected = anygpu.Session(UPSCALER, "cpu").run({"image": PHOTO})
    np.testing.assert_allclose(
        session.run({"image": PHOTO})["upscaled"], expected["upscaled"], atol=1e-6
    )


def test_an_address_that_is_wrong_or_has_no_library(monkeypatch):
    with pytest.raises(anygpu.ModelError, match="must have the form hf://owner/repository"):
        anygpu.Session("hf://owner/model.onnx")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(anygpu.ModelError, match="needs huggingface_hub"):
        anygpu.Session("hf://owner/repository/model.onnx")
