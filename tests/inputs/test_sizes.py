"""Tensors and settings of absurd sizes, which are refused before any time or memory is spent."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import anygpu
from anygpu.session.cpu import provider
from tests.inputs.models import parse
from tests.onnx.cases import Case, normal

HUGE = 2**50
ONE, PICTURE = np.ones((1, 1), np.float32), normal(1, 1, 2, 2)

BOMBS = {
    "ConstantOfShape": ([[HUGE]], {}),
    "Expand": ([ONE, [2**25, 2**25]], {}),
    "Range": ([0, HUGE, 1], {}),
    "Tile": ([ONE, [HUGE, 1]], {}),
    "Pad": ([ONE, [0, 0, 0, HUGE]], {}),
    "Resize": ([PICTURE, None, [1.0, 1.0, 1e8, 1e8]], {}),
    "OneHot": ([[0], HUGE, [0.0, 1.0]], {}),
    "RandomNormal": ([], {"shape": [HUGE]}),
    "MelWeightMatrix": ([2**25, 2**26, 8000, 0.0, 4000.0], {}),
}


def named(case):
    model, feeds = case.build()
    model.graph.node[0].name = "culprit"
    return model, feeds


@pytest.mark.parametrize("fed", [False, True], ids=["constant", "fed"])
@pytest.mark.parametrize("op", BOMBS)
def test_a_node_that_would_make_an_absurd_tensor(where, op, fed):
    inputs, attributes = BOMBS[op]
    if fed:
        arrays = (x if x is None else np.asarray(x) for x in inputs)
        inputs = [x.astype("f") if x is not None and x.dtype == float else x for x in arrays]
    model, feeds = named(Case(op, *inputs, **attributes))
    # ONNX Runtime has limits and words of its own.
    message = "'culprit'" if where == "cpu" and provider.onnxruntime() else "'culprit'.*too large"
    with pytest.raises((anygpu.InputError, anygpu.OutOfMemoryError), match=message):
        anygpu.Session(model, where).run(feeds)


def test_sizes_that_become_absurd_in_a_later_run(device):
    model = parse(
        "g (int64[2] n, float x) => (float y) "
        "{ [culprit] all = Expand(x, n) y = ReduceSum <keepdims = 0> (all) }"
    )
    session = anygpu.Session(model, device, fallback=False)
    assert session.run({"n": [3, 5], "x": 1.0})["y"] == 15
    with pytest.raises(anygpu.InputError, match=r"'culprit'.*too large.*4,398,046,511,104"):
        session.run({"n": [2**30, 2**30], "x": 1.0})
    assert session.run({"n": [4, 5], "x": 1.0})["y"] == 20


@pytest.mark.parametrize("op", ["ConstantOfShape(m)", "Expand(one, m)", "Tile(one, m)"])
def test_a_size_that_becomes_negative_in_a_later_run(device, op):
    model = parse(
        "g (float[n] x) => (float[?] y) <int64[1] three = {3}, float[1] one = {1}> "
        f"{{ s = Shape(x) m = Sub(s, three) [culprit] y = {op} }}"
    )
    session = anygpu.Session(model, device, fallback=False)
    assert session.run({"x": normal(5)})["y"].shape == (2,)
    with pytest.raises(anygpu.InputError, match="'culprit'"):
        session.run({"x": normal(2)})


def test_folding_leaves_a_vast_constant_to_the_device(device, monkeypatch):
    sizes, arange = [0], np.arange
    monkeypatch.setattr(np, "arange", lambda n, *a, **k: sizes.append(n) or arange(n, *a, **k))
    model = parse(
        "g () => (int32 y) <int32 zero = {0}, int32 one = {1}, int32 end = {20000000}> "
        "{ all = Range(zero, end, one) y = ReduceMax <keepdims = 0> (all) }"
    )
    assert anygpu.Session(model, device, fallback=False).run({})["y"] == 19_999_999
    assert max(sizes) < 20_000_000


def test_the_host_refuses_to_visit_a_vast_constant(device):
    model = parse(
        f"g () => (float[?] y) <int64[1] n = {{{2**40}}}, int64 one = {{1}}> "
        "{ [culprit] all = Expand(one, n) m = ReduceProd(all) y = ConstantOfShape(m) }"
    )
    with pytest.raises(anygpu.OutOfMemoryError, match=r"'culprit'.*too large for the CPU"):
        anygpu.Session(model, device, fallback=False).run({})


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("Reshape", ONE, [1] * 33), "33 axes, but the limit is 32"),
        (Case("Unsqueeze", ONE, list(range(5000))), "5002 axes"),
        (Case("Split", ONE, num_outputs=2**31), "its num_outputs is 2,147,483,648"),
        (Case("MaxPool", PICTURE, kernel_shape=[1, -1]), "negative size"),
        (Case("MaxPool", PICTURE, kernel_shape=[2**25] * 2, pads=[2**24] * 4), "too large"),
    ],
)
def test_absurd_settings(device, case, message):
    model, feeds = named(case)
    with pytest.raises((anygpu.InputError, anygpu.ModelError), match=f"'culprit'.*{message}"):
        anygpu.Session(model, device).run(feeds)


def test_a_tensor_of_the_most_axes(where):
    x = normal(2, *[1] * 30, 3)
    np.testing.assert_array_equal(*Case("Transpose", x).run(where), x.T)


def test_a_picture_that_claims_an_absurd_size(device, tmp_path):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 100_000, 100_000, 8, 2, 0, 0, 0))
    (path := tmp_path / "bomb.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    model = parse("g (float[1, 3, h, w] x) => (float[1, 3, h, w] y) { y = Neg(x) }")
    with pytest.raises(anygpu.InputError, match=r"bomb\.png.*10000000000 pixels.*limit"):
        anygpu.Session(model, device).run({"x": path})


def test_a_model_that_declares_an_absurd_input(where):
    model = parse("g (float[1, 3, 1000000, 1000000] x) => (float[1, 3, ?, ?] y) { y = Neg(x) }")
    session = anygpu.Session(model, where)
    with pytest.raises(anygpu.InputError, match=r"input 'x'.*too large"):
        session.prepare()
    with pytest.raises(anygpu.InputError, match="resized to 1000000×1000000"):
        session.run({"x": Image.new("RGB", (8, 8))})


def test_an_array_that_only_its_strides_keep_small(device):
    session = anygpu.Session(parse("g (float[n] x) => (float[n] y) { y = Neg(x) }"), device)
    feeds = {"x": np.broadcast_to(np.float32(1), [HUGE])}
    with pytest.raises(anygpu.InputError, match="too large"):
        session.run(feeds)
    for copying in (session.run_async, session.bind):
        with pytest.raises(anygpu.OutOfMemoryError):
            copying(feeds)


def test_absurd_tensors_of_the_low_level_interface(device):
    for each in (device, anygpu.Device("cpu")):
        for shape in ([HUGE], [HUGE, HUGE]):
            with pytest.raises(anygpu.OutOfMemoryError):
                each.empty(shape)
        with pytest.raises(anygpu.InputError, match="at most 64 axes"):
            each.empty([1] * 65)
