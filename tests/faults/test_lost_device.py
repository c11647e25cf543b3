"""A device that its driver has reset."""

import ctypes
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import slangpy

import anygpu
from anygpu import graphics
from anygpu.runtime.device import opening
from anygpu.session import recovery as supervisor
from tests.checking import assert_close, random
from tests.faults import driver
from tests.faults.driver import LOST, failing, lose
from tests.faults.models import SUM, Layers
from tests.ort import sessions

LAYERS = Layers()
INPUTS, RIGHT = LAYERS.case()


def reopening():
    return pytest.warns(anygpu.FallbackWarning, match="was lost, so it has been opened again")


@pytest.mark.parametrize("name", ["QueueSubmit", "GetSemaphoreCounterValue", "AllocateMemory"])
@pytest.mark.parametrize("call", [0, 1])
def test_a_run_that_meets_the_loss_is_made_again_on_the_gpu(own, name, call):
    session = anygpu.Session(LAYERS.model, own)
    with failing(own, name, LOST, [call]), reopening():
        assert_close(session.run(INPUTS)["y"], RIGHT)
    assert own.is_lost and not session.device.is_lost
    assert session.report().device == own.info.id and not session.report().fallbacks
    assert own.memory_used == 0


def test_a_loss_shows_in_a_sleeping_wait(own, monkeypatch):
    session = anygpu.Session(LAYERS.model, own, fallback=False)
    session.run(INPUTS)
    sleep = own._queue.backend.device.vk.WaitSemaphores
    with (
        driver.intercepted(own, "GetSemaphoreCounterValue", lambda *_: 0),
        driver.intercepted(own, "WaitSemaphores", lambda _, *x: sleep(*x[:2], 10**10) or LOST),
        pytest.raises(anygpu.DeviceLostError, match="vkWaitSemaphores failed"),
    ):
        session.run(INPUTS)


def test_a_wait_that_the_system_ends_is_no_result(own):
    """Windows sets every fence of a removed device to the largest value, and reports success."""

    def largest(real, device, semaphore, value):
        ctypes.c_uint64.from_address(value).value = 2**64 - 1
        return 0

    session = anygpu.Session(LAYERS.model, own, fallback=False)
    session.run(LAYERS.case(seed=1)[0])
    with (
        driver.intercepted(own, "GetSemaphoreCounterValue", largest),
        pytest.raises(anygpu.DeviceLostError, match="reset"),
    ):
        session.run(INPUTS)


def test_without_fallback_the_run_fails_and_the_next_works(own):
    session = anygpu.Session(LAYERS.model, own, fallback=False)
    earlier = session.run(INPUTS)["y"]
    with failing(own, "QueueSubmit", LOST), pytest.raises(anygpu.DeviceLostError, match="lost"):
        session.run(INPUTS)
    assert_close(earlier, RIGHT)
    assert_close(session.run(INPUTS)["y"], RIGHT)
    assert session.report().dispatches


def test_a_second_loss_soon_after_ends_on_the_cpu_and_a_later_one_does_not(own, monkeypatch):
    session = anygpu.Session(LAYERS.model, own)
    with monkeypatch.context() as patch:
        patch.setattr(supervisor, "_SECONDS_BETWEEN_LOSSES", 0)
        for _ in range(2):
            with failing(session.device, "QueueSubmit", LOST), reopening():
                session.run(INPUTS)
    with (
        failing(session.device, "QueueSubmit", LOST),
        pytest.warns(anygpu.FallbackWarning, match="on the CPU.*lost twice"),
    ):
        assert_close(session.run(INPUTS)["y"], RIGHT)
    assert_close(session.run(INPUTS)["y"], RIGHT)
    assert session.report().device == session.device.info.id == "cpu"


def test_a_gpu_that_cannot_be_opened_again_leaves_the_cpu(own, monkeypatch):
    def refuse(*_):
        raise anygpu.DeviceError("vkCreateDevice failed")

    lenient, strict = (anygpu.Session(LAYERS.model, own, fallback=x) for x in (True, False))
    lose(own)
    with monkeypatch.context() as patch:
        patch.setattr(opening, "on_vulkan", refuse)
        with pytest.warns(anygpu.FallbackWarning, match="cannot be opened again: vkCreateDevice"):
            assert_close(lenient.run(INPUTS)["y"], RIGHT)
        with pytest.raises(anygpu.DeviceLostError, match="cannot be opened again"):
            strict.run(INPUTS)
    assert_close(strict.run(INPUTS)["y"], RIGHT)


def test_threads_that_meet_one_loss_all_finish_on_one_new_device(own):
    session = anygpu.Session(LAYERS.model, own)
    session.run(INPUTS)

    def work(seed):
        inputs, right = LAYERS.case(seed=seed)
        assert_close(session.run(inputs)["y"], right)

    with failing(own, "QueueSubmit", LOST, [9]), reopening() as said, ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(64)))
    assert len(said) == 1 and session.report().dispatches


def test_all_on_the_lost_device_says_so_and_a_new_one_works(own, open_device):
    graph = anygpu.Graph()
    outputs = {"y": graph.input("x", [4], "float32") + 1}
    program, x = own.compile(graph, outputs), np.ones(4, np.float32)
    tensor, mapped, commands = own.tensor(x), own.tensor(x, "upload"), own.commands()
    commands.copy(mapped, tensor)
    program(x=x)
    lose(own)
    for use in (
        tensor.numpy,
        mapped.numpy,
        lambda: program(x=x),
        lambda: own.empty([4]),
        lambda: own.compile(graph, outputs),
        lambda: own.queue.submit(commands),
    ):
        with pytest.raises(anygpu.DeviceLostError, match="the device was lost"):
            use()
    fresh = open_device().compile(graph, outputs)
    assert_close(fresh(x=x)["y"], x + 1)
    with pytest.raises(anygpu.DeviceLostError, match="tensor for 'x' is on a device that was lost"):
        fresh(x=tensor)


def test_a_lost_tensor_is_named(own):
    session = anygpu.Session(LAYERS.model, own)
    x, y = own.tensor(INPUTS["x"]), own.empty(RIGHT.shape)
    with (
        failing(own, "QueueSubmit", LOST),
        reopening(),
        pytest.raises(anygpu.DeviceLostError, match="tensor of input 'x'"),
    ):
        session.run({"x": x})
    with pytest.raises(anygpu.DeviceLostError, match="tensor of output 'y'"):
        session.run(INPUTS, outputs={"y": y})
    assert_close(session.run({"x": session.device.tensor(INPUTS["x"])})["y"], RIGHT)


def test_a_lost_state_is_named_and_can_start_again(own):
    session, state, x = anygpu.Session(SUM, own), anygpu.State({"after": "before"}), random(500)
    session.run({"x": x, "before": x}, state)
    session.run({"x": x}, state)
    with (
        failing(own, "QueueSubmit", LOST),
        reopening(),
        pytest.raises(anygpu.DeviceLostError, match="state's value for 'before'"),
    ):
        session.run({"x": x}, state)
    with pytest.raises(anygpu.DeviceLostError):
        state["before"]
    session.run({"x": x, "before": x}, state)
    assert_close(session.run({"x": x}, state)["y"], 6 * x)


def test_bound_arrays_outlive_the_device(own):
    session, (inputs, right) = anygpu.Session(LAYERS.model, own), LAYERS.case(64)
    binding = session.bind(inputs)
    binding.run()
    with failing(own, "QueueSubmit", LOST), reopening():
        assert_close(binding.run()["y"], right)
    assert_close(binding.run()["y"], right)
    assert binding._inputs["x"]._queue is session.device._queue


def test_onnx_runtime_reports_the_loss_and_then_goes_on(open_device, monkeypatch):
    device = open_device()
    monkeypatch.setenv("ANYGPU_MEMORY_LIMIT", "99G")
    session = sessions.session(LAYERS.model.SerializeToString())
    session.disable_fallback()
    for _ in range(3):
        session.run(None, INPUTS)
    with failing(device, "QueueSubmit", LOST), pytest.raises(Exception, match="device was lost"):
        session.run(None, INPUTS)
    with warnings.catch_warnings(action="error"):
        for _ in range(3):
            assert_close(session.run(None, INPUTS)[0], RIGHT)


def removed(*_):
    raise RuntimeError("submit failed with DXGI_ERROR_DEVICE_REMOVED")


def test_through_slangpy(open_device, monkeypatch):
    own = open_device("slangpy-vulkan")
    session = anygpu.Session(LAYERS.model, own)
    session.run(INPUTS)

    before = own._queue.backend.device
    monkeypatch.setattr(own._queue.backend._queue, "_flush", removed)
    with reopening():
        assert_close(session.run(INPUTS)["y"], RIGHT)
    assert own.is_lost and session.device._queue.backend.device is not before
    assert session.report().dispatches


def test_a_renderers_device_is_left_to_it():
    device = slangpy.Device(slangpy.DeviceType.vulkan, enable_hot_reload=False)
    with graphics.SlangPyDevice(device) as theirs:
        session = anygpu.Session(LAYERS.model, theirs)
        with pytest.raises(anygpu.InputError, match="belongs to an application"):
            pickle.dumps(session)
        lose(theirs)
        with pytest.warns(anygpu.FallbackWarning, match="only the application can open it"):
            assert_close(session.run(INPUTS)["y"], RIGHT)
    device.close()
