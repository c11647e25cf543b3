"""A session owns what it loaded, and a call what it was given."""

import array
import collections
import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import onnx
import pandas
import pytest
from PIL import Image

import anygpu
from anygpu.onnx import files
from tests.images.models import copier
from tests.inputs.models import parse
from tests.inputs.test_external_weights import FEEDS, PLACES, W, write
from tests.inputs.test_external_weights import external as stored

X = np.float32([[1, 2]])


def scaling(factor):
    return parse(
        f"g (float[n, 2] x) => (float[n, 2] y) <float w = {{{factor}}}> {{ y = Mul(x, w) }}"
    )


def session_on(where, model, **options):
    return anygpu.Session(model, where, fallback=where == "cpu", **options)


def answers(session, feeds):
    return [x.run(feeds)["y"] for x in (session, pickle.loads(pickle.dumps(session)))]


def test_a_file_that_is_saved_over(where, tmp_path):
    onnx.save(scaling(2), path := tmp_path / "m.onnx")
    session = session_on(where, path)
    onnx.save(scaling(3), path)
    np.testing.assert_array_equal(answers(session, {"x": X}), [2 * X] * 2)


def test_a_proto_and_arguments_that_are_edited(where):
    model, sizes = scaling(2), {"n": 1}
    sessions = session_on(where, model), session_on(where, model, sizes=sizes)
    model.graph.initializer[0].float_data[0], sizes["n"] = 3, 5
    for session in sessions:
        np.testing.assert_array_equal(answers(session, {"x": X}), [2 * X] * 2)


def test_a_format_whose_list_is_edited():
    session = copier("cpu", mean=(mean := [1, 2, 3]))
    mean[0] = 9
    y = session.run({"x": np.zeros((1, 1, 3), np.uint8)})["y"]
    np.testing.assert_array_equal(y.ravel(), [-1, -2, -3])


@pytest.mark.parametrize("place", PLACES)
def test_small_weights_that_are_cut_short_and_another_folder(where, place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    W.tofile("w.bin")
    session = session_on(where, write(tmp_path, place).name)
    W[:1].tofile("w.bin")
    monkeypatch.chdir(tmp_path.parent)
    np.testing.assert_array_equal(answers(session, FEEDS), [2 * W] * 2)


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file be replaced")
class TestMappedWeights:
    @pytest.fixture(autouse=True)
    def weights(self, tmp_path, monkeypatch):
        monkeypatch.setattr(files, "MOST_COPIED_WEIGHTS", 0)
        W.tofile(path := tmp_path / "w.bin")
        os.utime(path, (1, 1))
        return path

    @pytest.mark.parametrize("change", ["others", "none", "one", "same time"])
    def test_a_change_before_they_are_read(self, where, weights, change):
        session = session_on(where, write(weights.parent))
        one = np.where(W == 4, -1, W)  # which lies between the samples
        {"none": W[:0], "one": one}.get(change, -W).tofile(weights)
        if change == "same time":
            os.utime(weights, (1, 1))
        for use in (lambda: session.run(FEEDS), lambda: pickle.dumps(session)):
            with pytest.raises(anygpu.ModelError, match=r"'w\.bin', which has changed"):
                use()

    @pytest.mark.parametrize("on_gpu", [True, False])
    def test_a_change_after_they_are_read(self, device, on_gpu, weights):
        session = session_on(device if on_gpu else "cpu", write(weights.parent))
        session.run(FEEDS)
        for others in (-W, W[:0]):
            others.tofile(weights)
            np.testing.assert_array_equal(session.run(FEEDS)["y"], 2 * W)

    def test_a_change_before_an_overflow(self, device, weights, first_use):
        model = parse(
            "g (float[n, 300] x) => (float[n, 300] y) { p = MatMul(x, w) y = MatMul(p, w) }"
        )
        w = np.eye(300, dtype=np.float32)
        model.graph.initializer.append(stored("w", w.shape, location="w.bin"))
        w.tofile(weights)
        (path := weights.with_name("m.onnx")).write_bytes(model.SerializeToString())
        session = session_on(device, path, precision="fp16")
        np.testing.assert_array_equal(session.run({"x": [W]})["y"], [W])
        W[:0].tofile(weights)
        with pytest.raises(anygpu.ModelError, match="which has changed"):
            session.run({"x": [W * 1e4]})

    def test_a_file_that_another_takes_the_place_of(self, where, weights):
        session = session_on(where, write(weights.parent))
        (-W).tofile(other := weights.with_name("other"))
        other.replace(weights)
        np.testing.assert_array_equal(answers(session, FEEDS), [2 * W] * 2)


@pytest.fixture
def hold():
    """Keeps a session's background busy, until the event that it returns is set."""
    free = threading.Event()
    yield lambda session: session._background.start(free.wait) and free
    free.set()


class Wrapper:
    def __init__(self, data):
        self._data = data

    def __array__(self, dtype=None, copy=None):
        return self._data


def test_buffers_of_any_kind_that_are_refilled(hold):
    session = anygpu.Session(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), "cpu")
    floats, doubles, data = array.array("f", [1, 2]), array.array("d", [1, 2]), X[0].copy()
    queue, series = collections.deque([1, 2]), pandas.Series(X[0].copy())
    given = floats, doubles, memoryview(floats), queue, series, Wrapper(data)
    free = hold(session)
    futures = [each.run_async({"x": x}) for x in given for each in (session, session.bind())]
    bindings = [session.bind({"x": x}) for x in given]
    floats[0] = doubles[0] = data[0] = queue[0] = series.iloc[0] = 9
    free.set()
    for outputs in (*(x.result() for x in futures), *(x.run() for x in bindings)):
        np.testing.assert_array_equal(outputs["y"], [-1, -2])


def test_a_data_frame_that_is_refilled(device, hold):
    session, frame = session_on(device, scaling(2)), pandas.DataFrame(X.copy())
    free = hold(session)
    future, binding = session.run_async({"x": frame}), session.bind({"x": frame})
    frame.iloc[0, 0] = 9
    free.set()
    np.testing.assert_array_equal([future.result()["y"], binding.run()["y"]], [2 * X] * 2)


def test_files_are_those_of_the_call(hold, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session = copier("cpu")
    for name, colour in (("in.png", "red"), ("first.png", "lime")):
        Image.new("RGB", (2, 2), colour).save(name)
    free = hold(session)
    session.run_async({"x": "in.png"}, outputs={"y": "first.png"})
    last = session.run_async({"x": ["first.png"]}, outputs={"y": ["second.png"]})
    binding = session.bind({"x": "in.png"}, outputs={"y": "bound.png"})
    Image.new("RGB", (2, 2), "blue").save("in.png")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    free.set()
    last.result(), binding.run()
    for name in ("first.png", "second.png", "bound.png"):
        with Image.open(tmp_path / name) as image:
            assert image.getpixel((0, 0)) == (255, 0, 0)


def test_runs_in_the_background_while_pillow_is_being_imported(tmp_path):
    program = """if True:
        import sys, numpy, anygpu
        session = anygpu.Session(sys.argv[1], "cpu", images=anygpu.ImageFormat(range=(0, 1)))
        assert "PIL.Image" not in sys.modules
        x = numpy.zeros((64, 64, 3), numpy.uint8)
        runs = [session.run_async({"x": x}, outputs={"y": f"{n}.png"}) for n in range(12)]
        [run.result() for run in runs]
    """
    model = parse("g (float[1, 3, h, w] x) => (float[1, 3, h, w] y) { y = Relu(x) }")
    onnx.save(model, tmp_path / "m.onnx")
    subprocess.run([sys.executable, "-c", program, "m.onnx"], cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("*.png"))) == 12


def test_a_half_imported_pillow(monkeypatch):
    session = copier("cpu")
    monkeypatch.setitem(sys.modules, "PIL.Image", type(sys)("PIL.Image"))
    assert session.run_async({"x": [[[[1]], [[2]], [[3]]]]}).result()["y"].sum() == 6
