"""Weights in files beside the model, which must be whole and lie in its folder."""

import os

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import anygpu
from anygpu.session.cpu import provider
from anygpu.session.interpreter import Interpreter
from tests.inputs.models import function, parse

W = np.arange(300, dtype=np.float32)
FEEDS = {"x": W, "c": np.array(True)}
HEAD = "g (float[300] x, bool c) => (float[300] y)"
STORED, CONSTANT = "<float[1] w = {0}>", "w = Constant <value = float[1] {0}> ()"


def _in_a_loop():
    model = parse(
        f"""{HEAD} {{ once = Constant <value_int = 1> () y = Loop(once, c, x) <
        body = b (int64 i, bool go, float[300] a) => (bool on, float[300] p) {STORED}
        {{ on = Identity(go) p = Add(a, w) }}> }}"""
    )
    return model, model.graph.node[1].attribute[0].g.initializer[0]


def _in_the_graph():
    model = parse(f"{HEAD} {STORED} {{ y = Add(x, w) }}")
    return model, model.graph.initializer[0]


def _in_an_attribute():
    model = parse(f"{HEAD} {{ {CONSTANT} y = Add(x, w) }}")
    return model, model.graph.node[0].attribute[0].t


def _in_a_function():
    model = parse(f"{HEAD} {{ y = own.f(x) }} {function('f', f'{CONSTANT} b = Add(a, w)')}")
    return model, model.functions[0].node[0].attribute[0].t


PLACES = [_in_the_graph, _in_a_loop, _in_an_attribute, _in_a_function]


def external(name, dims, data_type=TensorProto.FLOAT, **entries):
    tensor = TensorProto(name=name, data_type=data_type, dims=dims)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def write(folder, place=_in_the_graph, **entries):
    model, tensor = place()
    tensor.CopyFrom(external("w", [300], **{"location": "w.bin", **entries}))
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return path


@pytest.fixture
def folder(tmp_path):
    """Good weights lie in it, and beside it."""
    (folder := tmp_path / "model").mkdir()
    for each in (tmp_path, folder):
        W.tofile(each / "w.bin")
    return folder


def check(path, where):
    session = anygpu.Session(path, where, fallback=where == "cpu")
    np.testing.assert_array_equal(session.run(FEEDS)["y"], 2 * W)


@pytest.mark.parametrize("place", PLACES)
def test_weights_are_found_wherever_the_model_uses_them(folder, place, where):
    check(write(folder, place), where)


@pytest.mark.parametrize("place", PLACES)
def test_weights_outside_the_folder_are_refused(folder, place):
    (folder / "link.bin").symlink_to(folder.parent / "w.bin")
    (folder / "up").symlink_to(folder.parent, target_is_directory=True)
    (folder.parent / "other").mkdir()
    (folder / "aside").symlink_to(folder.parent / "other", target_is_directory=True)
    spelt = ["../w.bin", "..\\w.bin", "a/../../w.bin", folder.parent / "w.bin", "C:w.bin"]
    linked = ["link.bin", "up/w.bin"] + ["aside/../w.bin"] * (os.name == "posix")
    for location in spelt + linked:
        with pytest.raises(anygpu.ModelError, match="outside its folder"):
            anygpu.Session(write(folder, place, location=location), "cpu")


@pytest.mark.parametrize("place", [_in_the_graph, _in_a_loop])
def test_the_links_of_a_hubs_cache_are_followed(tmp_path, place, where, monkeypatch):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "c0ffee"
    for each in (blobs, snapshot):
        each.mkdir(parents=True)
    write(blobs, place).rename(blobs / "1a")
    W.tofile(blobs / "2b")
    for name, blob in (("model.onnx", "1a"), ("w.bin", "2b")):
        (snapshot / name).symlink_to(os.path.join("..", "..", "blobs", blob))
    if where == "cpu" and provider.onnxruntime():
        monkeypatch.delattr(Interpreter, "_entry")  # which would stand in for it
    check(snapshot / "model.onnx", where)


def test_a_hard_link_is_a_file_like_any_other(folder, device):
    os.link(folder / "w.bin", folder.parent / "installed.bin")
    check(write(folder), device)


@pytest.mark.parametrize(
    ("entries", "contents", "fault"),
    [
        ({"location": "absent.bin"}, W, "'absent.bin', which does not exist"),
        ({"location": ""}, W, "which is no file"),
        ({"location": "w\0.bin"}, W, "cannot be read"),
        ({}, W[:-1], "truncated: it has 1,196 bytes, and 'w' ends at 1,200"),
        ({}, b"", "truncated"),
        ({"offset": 2**70}, W, "truncated"),
        ({"offset": -4}, W, "impossible offset '-4'"),
        ({"offset": "four"}, W, "impossible offset 'four'"),
        ({"length": 8}, W, r"'w' has 8 bytes; FLOAT\[300\] needs 1,200"),
        ({}, b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_weights_that_are_missing_or_damaged(folder, entries, contents, fault):
    (folder / "w.bin").write_bytes(bytes(contents))
    with pytest.raises(anygpu.ModelError, match=fault):
        anygpu.Session(write(folder, **entries), "cpu")


def test_a_model_without_its_path_reads_no_file(folder, monkeypatch):
    monkeypatch.chdir(folder)
    path = write(folder)
    for model in (path.read_bytes(), onnx.load(path, load_external_data=False)):
        with pytest.raises(anygpu.ModelError, match="must be loaded by its path"):
            anygpu.Session(model, "cpu")


def test_weights_of_four_bits_and_at_odd_offsets(tmp_path, device):
    codes = np.arange(-7, 8).astype(ml_dtypes.int4)
    packed = numpy_helper.from_array(codes).raw_data
    (tmp_path / "w.bin").write_bytes(b"?" + packed + np.float32(0.5).tobytes())
    model = parse("g () => (float[15] y) { y = DequantizeLinear(codes, scale) }")
    model.graph.initializer.extend(
        [
            external("codes", [15], TensorProto.INT4, location="w.bin", offset=1),
            external("scale", [], location="w.bin", offset=9),
        ]
    )
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    y = anygpu.Session(path, device, fallback=False).run({})["y"]
    np.testing.assert_array_equal(y, np.arange(-7, 8) / 2)


def test_more_weights_than_a_process_may_have_open_files(folder, device):
    resource = pytest.importorskip("resource")
    names = [f"w{n}" for n in range(300)]
    model = parse("g () => (float[300] y) { }")
    model.graph.node.append(helper.make_node("Concat", names, ["y"], axis=0))
    weights = (external(name, [1], location="w.bin", offset=4 * n) for n, name in enumerate(names))
    model.graph.initializer.extend(weights)
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())

    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, before[1]))
    try:
        y = anygpu.Session(path, device, fallback=False).run({})["y"]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    np.testing.assert_array_equal(y, W)
