"""Warming up, following and cancelling a session's work."""

import threading

import numpy as np
import pytest

import anygpu
from anygpu import activity
from anygpu.backends.vulkan.pipelines import Pipelines
from anygpu.onnx.trace import Tracer
from tests.images.models import PHOTO, UPSCALER, assert_within, copier, parse
from tests.processes.models import COUNTING

TILES = {"fit": "tile", "size": (64, 64), "overlap": 4}
everywhere = pytest.mark.parametrize("where", ["vulkan", "cpu"])


def assert_counts_up(calls):
    done = [each for each, _ in calls]
    assert done == sorted(done) and done[-1] == calls[-1][1]
    assert all(each < total for each, total in calls[:-1])


@everywhere
def test_tiles_of_several_pictures_are_counted_together(where):
    calls = []
    session, pictures = copier(where, **TILES), [PHOTO, PHOTO.resize((30, 30))]
    session.run({"x": pictures}, outputs={"y": "pixels"}, progress=lambda *x: calls.append(x))
    assert calls == [(done, 13) for done in range(14)]  # 4×3 and 1


def test_any_other_run_is_one_step(device):
    calls, session = [], copier(device)
    session.run({"x": np.zeros((1, 3, 4, 4), np.float32)}, progress=lambda *x: calls.append(x))
    assert calls == [(1, 1)]


@everywhere
def test_cancelling_stops_at_the_next_tile_and_spoils_nothing(where, tmp_path):
    session, cancel, calls = copier(where, **TILES), threading.Event(), []
    (path := tmp_path / "result.png").write_bytes(b"what was there")

    def progress(done, _):
        calls.append(done)
        if done == 2:
            cancel.set()

    with pytest.raises(anygpu.CancelledError):
        session.run({"x": PHOTO}, outputs={"y": path}, progress=progress, cancel=cancel)
    assert calls == [0, 1, 2] and path.read_bytes() == b"what was there"
    assert_within(0, session.run({"x": PHOTO}, outputs={"y": "pixels"})["y"], PHOTO)


@everywhere
def test_another_thread_cancels_a_loop_that_would_not_end(where):
    session, cancel, x = anygpu.Session(COUNTING, where), threading.Event(), np.zeros(4, np.float32)
    assert session.run({"turns": 2, "x": x})["y"][0] == 2
    endless = session.run_async({"turns": 9_000_000, "x": x}, cancel=cancel)
    following = session.run_async({"turns": 3, "x": x})
    threading.Timer(0.2, cancel.set).start()
    with pytest.raises(anygpu.CancelledError):
        endless.result(60)
    assert following.result(60)["y"][0] == 3


def test_a_cancelled_run_leaves_its_state_as_it_was(device, monkeypatch):
    """It is cancelled in its wait, so the device goes on with it."""
    model = parse("(float[99] x, float[99] sum) => (float[99] sum2)", "sum2 = Add(sum, x)")
    session, state = anygpu.Session(model, device), anygpu.State({"sum2": "sum"})
    ones, cancel = np.ones(99, np.float32), threading.Event()
    session.run({"x": ones, "sum": ones}, state)
    session.run({"x": ones}, state)
    with monkeypatch.context() as patch, pytest.raises(anygpu.CancelledError):
        backend = device._queue.backend
        patch.setattr(backend, "wait", lambda _: (cancel.set(), activity.check()))
        session.run({"x": ones}, state, cancel=cancel)
    session.run({"x": ones}, state)
    assert (state["sum"] == 4).all()


def test_after_prepare_a_run_compiles_nothing(device, monkeypatch):
    session, calls = anygpu.Session(UPSCALER, device, fallback=False), []
    sizes, outputs = [{"image": (23, 9)}, {"height": 8, "width": 11}], {"upscaled": "image"}
    session.prepare_async(sizes, outputs=outputs, progress=lambda *x: calls.append(x)).result(120)
    assert_counts_up(calls)
    assert calls[-1][0] > len(sizes)

    monkeypatch.setattr(Pipelines, "get", lambda *_: pytest.fail("compiled"))
    monkeypatch.setattr(Tracer, "trace", lambda *_: pytest.fail("imported"))
    for given in (PHOTO.resize((20, 10)), np.zeros((1, 3, 10, 20), np.float32)):
        assert session.run({"image": given}, outputs=outputs)["upscaled"].size == (40, 20)


def test_prepare_can_be_cancelled_between_shaders(device):
    model = parse(
        "(float[n, 77] x) => (float[n] y)", 'a = Softmax(x)  y = Einsum<equation = "ab->a">(a)'
    )
    session, cancel = anygpu.Session(model, device), threading.Event()
    with pytest.raises(anygpu.CancelledError):
        session.prepare(progress=lambda done, _: done and cancel.set(), cancel=cancel)
    y = session.run({"x": np.ones((1, 77), np.float32)})["y"]
    np.testing.assert_allclose(y, 1, rtol=1e-5)


def test_prepare_forgives_made_up_indices(device):
    model = parse("(float[1, 5] x, int32[3] i) => (float[3, 5] y)", "y = Gather(x, i)")
    session = anygpu.Session(model, device, fallback=False)
    session.prepare()
    assert session.run({"x": np.ones((1, 5), np.float32), "i": [0, 0, -1]})["y"].sum() == 15


def test_bad_arguments_are_named(device, tmp_path):
    session = copier(device)
    for call, message in [
        (lambda: session.prepare(), "axis 2 of input 'x' has no fixed size: give 'h' a number"),
        (lambda: session.prepare({"depth": 3}), "no size or input 'depth'"),
        (lambda: session.prepare({"h": -1}), "-1 is no size for 'h'"),
        (lambda: session.prepare((640, 480)), "sizes is a dict"),
        (lambda: session.prepare({"x": (4, 4)}, outputs={"y": tmp_path / "a.png"}), "takes one of"),
        (lambda: session.run({"x": PHOTO}, cancel=True), "must be a threading.Event"),
        (lambda: session.run({"x": PHOTO}, progress=True), "must be a function"),
    ]:
        with pytest.raises(anygpu.InputError, match=message):
            call()
