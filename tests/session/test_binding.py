"""Outputs that stay on the device, bindings, and runs in the background."""

import asyncio
import threading
from concurrent.futures import Future, wait

import numpy as np
import pytest

import anygpu
from tests.images.models import PHOTO, UPSCALER, assert_within, parse

X = np.arange(200, dtype=np.float32)
SUM = parse(
    "(float[n] a, float[n] b) => (float[n] y, float total)",
    "y = Add(a, b) total = ReduceSum <keepdims = 0> (y)",
)


@pytest.fixture(params=["gpu", "cpu"])
def adder(request, device):
    return anygpu.Session(SUM, device if request.param == "gpu" else "cpu")


def test_chaining_reads_nothing_back(device, transfers):
    first, second = (anygpu.Session(UPSCALER, device.info.id) for _ in range(2))
    photo = PHOTO.resize((24, 16))
    expected = second.run({"image": first.run({"image": photo})["upscaled"]})["upscaled"]

    transfers.update(down=0)
    between = first.run({"image": photo}, outputs={"upscaled": "tensor"})["upscaled"]
    assert isinstance(between, anygpu.Tensor) and between.memory == "device"
    assert transfers["down"] == 0
    transfers.update(up=0)
    result = second.run({"image": between})["upscaled"]
    assert transfers == {"up": 0, "down": result.nbytes}
    assert_within(1e-6, result, expected)


def test_a_small_output_stays_too(device, transfers):
    outputs = {"y": "tensor", "total": "tensor"}
    results = anygpu.Session(SUM, device).run({"a": X[:3], "b": X[:3]}, outputs=outputs)
    assert transfers["down"] == 0
    assert results["total"].numpy() == 6


def test_a_binding_uploads_once_and_writes_in_place(device, transfers):
    y, b = device.empty([200]), X.copy()
    binding = anygpu.Session(SUM, device).bind({"a": X, "b": b}, outputs={"y": y})
    b[:] = 0
    assert binding.run() == {"y": y, "total": 2 * X.sum()}
    assert transfers == {"up": 0, "down": 4}
    np.testing.assert_array_equal(y.numpy(), 2 * X)


def test_bound_inputs_can_be_replaced_or_passed_over(adder):
    a = adder.device.tensor(X)
    binding = adder.bind({"a": a}, outputs={"y": "tensor"})
    kept = binding.run({"b": X})["y"]
    a.write(-X)
    binding["b"] = 3 * X
    np.testing.assert_array_equal(binding.run()["y"].numpy(), 2 * X)
    assert binding.run({"b": X})["total"] == 0
    assert binding.run_async().result()["total"] == 2 * X.sum()
    np.testing.assert_array_equal(kept.numpy(), 2 * X)


def test_a_bound_picture_is_read_once(device, tmp_path):
    PHOTO.save(path := tmp_path / "photo.png")
    session = anygpu.Session(UPSCALER, device)
    binding = session.bind({"image": path}, outputs={"upscaled": "image"})
    path.unlink()
    assert binding.run() == session.run({"image": PHOTO}, outputs={"upscaled": "image"})


def test_a_state_with_an_output_on_the_device(adder):
    state = anygpu.State({"y": "a"})
    adder.run({"a": X, "b": X}, state)
    binding = adder.bind({"b": X}, state, outputs={"total": "tensor"})
    assert [binding.run()["total"].numpy() / X.sum() for _ in range(2)] == [3, 4]
    assert adder.run({"b": X}, state) == {"total": 5 * X.sum()}
    with pytest.raises(anygpu.InputError, match="carries output 'y'"):
        adder.run({"b": X}, state, outputs={"y": "tensor"})


def test_wrong_destinations_and_bindings(adder):
    inputs = {"a": X, "b": X}
    with pytest.raises(anygpu.InputError, match=r"output 'y' needs a Tensor of float32\[200\]"):
        adder.run(inputs, outputs={"y": adder.device.empty([7])})
    with pytest.raises(anygpu.InputError, match="there is no output 'z'"):
        adder.bind(outputs={"z": "tensor"})
    with pytest.raises(anygpu.InputError, match="but not to 'tenser'"):
        adder.bind(outputs={"y": "tenser"})
    with pytest.raises(anygpu.InputError, match="outputs maps names"):
        adder.run(inputs, outputs=["y"])
    with pytest.raises(anygpu.InputError, match="there is no input 'c'"):
        adder.bind({"c": X})
    with pytest.raises(anygpu.InputError, match="input 'b' is missing"):
        adder.bind({"a": X}).run()


def test_background_runs_keep_their_order_and_their_inputs(adder):
    state, b = anygpu.State({"y": "a"}), np.empty_like(X)
    futures = [adder.run_async({"a": 0 * X, "b": 0 * X}, state)]
    for step in range(1, 6):
        b[:] = step
        futures.append(adder.run_async({"b": b}, state))
    assert isinstance(futures[0], Future) and not wait(futures).not_done
    assert [future.result()["total"] / 200 for future in futures] == [0, 1, 3, 6, 10, 15]


def test_awaiting_gives_results_and_errors(adder):
    async def both():
        runs = (adder.run_async({"a": X, "b": b}) for b in (X, "text"))
        return await asyncio.gather(*runs, return_exceptions=True), await adder.run_async(
            {"a": X, "b": -X}
        )

    (good, bad), last = asyncio.run(both())
    assert good["total"] == 2 * X.sum() and last["total"] == 0
    assert isinstance(bad, anygpu.InputError)


def test_a_run_that_has_not_started_can_be_cancelled(adder, monkeypatch):
    gate, made = threading.Event(), []
    monkeypatch.setattr(adder, "run", lambda inputs, *_, **__: gate.wait() and made.append(inputs))
    first, second, third = (adder.run_async({"a": number}) for number in range(3))
    assert second.cancel()
    gate.set()
    wait([first, third])
    assert made == [{"a": 0}, {"a": 2}]


def test_another_librarys_array_may_be_reused_at_once():
    class Foreign:
        dtype = "its own"
        values = X.copy()

        def __array__(self, dtype=None, copy=None):
            return self.values

    session, release = anygpu.Session(SUM, "cpu"), threading.Event()
    session._background.start(release.wait)
    pending = session.run_async({"a": Foreign(), "b": X})
    Foreign.values[:] = 0
    release.set()
    np.testing.assert_array_equal(pending.result()["y"], 2 * X)
