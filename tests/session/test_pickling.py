"""A session that travels to another process."""

import multiprocessing
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import anygpu
from tests import tested
from tests.checking import assert_close, random
from tests.faults.models import Layers, parse
from tests.images.models import PHOTO

LAYERS = Layers()
INPUTS, RIGHT = LAYERS.case()


def travelled(session):
    return pickle.loads(pickle.dumps(session))


def doubled(x):
    return x * 2


class Named(anygpu.Session):
    def __init__(self, model, device):
        self._before = 1
        super().__init__(model, device)
        self.after = 2


def test_to_a_spawned_process():
    session = anygpu.Session(LAYERS.model, tested.name(), fallback=False)
    session.run_async(INPUTS).result()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_close(pool.apply(session.run, [INPUTS])["y"], RIGHT)


@pytest.mark.parametrize("name", [tested.name(), "cpu"])
def test_external_weights_come_along(tmp_path, name):
    (folder := tmp_path / "model").mkdir()
    onnx.save(Layers().model, folder / "m.onnx", save_as_external_data=True, location="m.data")
    data = pickle.dumps(anygpu.Session(folder / "m.onnx", name, batch=8))
    shutil.rmtree(folder, ignore_errors=True)
    session = travelled(pickle.loads(data))
    assert_close(session.run(INPUTS)["y"], RIGHT)
    assert bool(session.report().dispatches) == (name != "cpu")
    if name == "cpu":
        assert session._supervisor.runner().cpu._session.providers() == ["CPUExecutionProvider"]


def test_every_argument_comes_along():
    model = parse("g (float[n, 3, h, w] x) => (float[n, 3, h, w] y) { y = Relu(x) }")
    device = anygpu.Device(tested.name(), without=["float64"], priority="low", memory_limit="1G")
    options = {
        "precision": "fp16",
        "fallback": False,
        "metacommands": False,
        "operators": {"Relu": doubled},
        "images": {"x": anygpu.ImageFormat(range=(0, 1), mean=(0.1, 0.2, 0.3), fit="crop")},
        "output_images": anygpu.ImageFormat(range=(0, 2)),
        "sizes": {"h": 16, "w": 24},
        "batch": 1,
    }
    session = anygpu.Session(model, device, **options)
    other = travelled(session)
    assert other._options == options and other.device._queue is device._queue
    assert (other.inputs, other.outputs, other.info) == (
        session.inputs,
        session.outputs,
        session.info,
    )
    np.testing.assert_array_equal(other.run({"x": PHOTO})["y"], session.run({"x": PHOTO})["y"])


def test_auto_is_chosen_where_it_arrives(monkeypatch):
    monkeypatch.setenv("ANYGPU_DEVICE", "cpu")
    data = pickle.dumps(anygpu.Session(LAYERS.model))
    monkeypatch.setenv("ANYGPU_DEVICE", tested.name())
    session = pickle.loads(data)
    assert_close(session.run(INPUTS)["y"], RIGHT)
    assert session.report().dispatches


def test_a_missing_device_is_reported_by_the_first_run():
    state = anygpu.Session(LAYERS.model, "cpu").__getstate__()
    session = anygpu.Session.__new__(anygpu.Session)
    session.__setstate__(state | {"device": {"spec": "vulkan:99"}})
    with pytest.raises(anygpu.DeviceError, match="no device 'vulkan:99'"):
        session.run(INPUTS)


def test_a_subclass_keeps_its_own(device):
    other = travelled(Named(LAYERS.model, device))
    assert (type(other), other._before, other.after) == (Named, 1, 2)


def test_format_1_opens(monkeypatch):
    """The file is never rewritten. It has a picture's format, fixed sizes and external weights."""
    monkeypatch.setenv("ANYGPU_DEVICE", tested.name())
    session = pickle.loads(Path(__file__).with_name("version-1.pickle").read_bytes())
    x = random(2, 3, 4, 4)
    assert session.inputs[0].shape == (2, 3, 4, 4)
    assert_close(session.run({"x": x})["y"], x + np.arange(4, dtype=np.float32))
    assert session.preprocess({"x": [np.full((9, 9, 3), 255, np.uint8)] * 2})["x"].max() == 2


def test_a_later_format_is_refused():
    state = anygpu.Session(LAYERS.model, "cpu").__getstate__()
    with pytest.raises(anygpu.ModelError, match="pickled in format 2"):
        anygpu.Session.__new__(anygpu.Session).__setstate__(state | {"version": 2})
