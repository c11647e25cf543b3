"""Each mistake gets one clear message from `anygpu run`, and loses no file."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

MISTAKES = {
    "absent.onnx x.npy -o y.npy": "absent.onnx",
    "cut.onnx x.npy -o y.npy": "cut.onnx",
    "empty.onnx x.npy -o y.npy": "empty.onnx",
    "model.onnx absent.npy -o y.npy": "cannot read absent.npy",
    "model.onnx absent.png -o y.npy": "cannot read absent.png",
    "model.onnx cut.npy -o y.npy": "cut.npy is damaged",
    "model.onnx cut.npz -o y.npy": "cut.npz is damaged",
    "model.onnx cut.png -o y.npy": "cannot read cut.png",
    "model.onnx empty.png -o y.npy": "not an image",
    "model.onnx pickled.npy -o y.npy": "not a plain .npy file",
    "model.onnx -o y.npy": "signal",
    "model.onnx wrong=x.npy -o y.npy": "no input named 'wrong'; it takes 'signal'",
    "model.onnx misnamed.npz -o y.npy": "signal",
    "model.onnx signal=misnamed.npz -o y.npy": "no array named 'signal'",
    "model.onnx x.npy long.npy -o y.npy": "no input left for long.npy",
    "model.onnx signal=x.npy signal=x.npy -o y.npy": "given twice",
    "model.onnx integers.npy -o y.npy": "int64",
    "model.onnx long.npy -o y.npy": "signal",
    "model.onnx photo.png -o y.npy": "input 'signal' takes float32 of shape [3], which is not",
    "model.onnx x.npy -o photo.png": "output 'y' is float32[3], which is not a picture",
    "model.onnx x.npy -o y.txt": "must end in .npy",
    "model.onnx x.npy -o absent/y.npy": "there is no folder absent",
    "model.onnx x.npy -o folder": "it is a folder",
    "model.onnx x.npy -o x.npy": "would overwrite the input x.npy",
    "model.onnx signal=x.npy -o folder/../x.npy": "would overwrite the input x.npy",
    "model.onnx x.npy -o y.npy --range 1..0": "--range must be like 0..1",
    "model.onnx x.npy -o y.npy --range bytes": "--range must be like 0..1",
    "model.onnx x.npy -o y.npy --device abacus": "abacus",
}


@pytest.fixture(autouse=True)
def files(cli, model):
    model("(float[3] signal) => (float[3] y)", "y = Neg(signal)")
    signal = np.float32([1, 2, 3])
    np.save("x.npy", signal)
    np.save("long.npy", np.tile(signal, 2))
    np.save("integers.npy", signal.astype(np.int64))
    np.save("pickled.npy", np.array([{}], object))
    np.savez("misnamed.npz", wrong=signal, other=signal)
    Image.radial_gradient("L").save("photo.png")
    Path("folder").mkdir()
    for whole in map(Path, ("model.onnx", "x.npy", "misnamed.npz", "photo.png")):
        data = whole.read_bytes()
        whole.with_stem("cut").write_bytes(data[: len(data) // 2])
        whole.with_stem("empty").touch()


@pytest.mark.parametrize("arguments", MISTAKES)
def test_mistake(refused, arguments):
    assert MISTAKES[arguments] in refused(*arguments.split())


def test_several_outputs_need_an_archive(refused, model):
    path = model("(float[3] x) => (float[3] a, float[3] b)", "a = Neg(x) b = Abs(x)")
    assert "2 outputs ('a', 'b'), which need a .npz" in refused(path, "x.npy", "-o", "y.npy")


def test_a_full_disk_keeps_the_earlier_output(refused, monkeypatch):
    def fail(file, *_, **__):
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(np, "save", fail)
    assert "cannot write long.npy: No space" in refused("model.onnx", "x.npy", "-o", "long.npy")
