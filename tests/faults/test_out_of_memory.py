"""A driver that has no more memory, and a limit that the caller has set."""

import gc
import warnings

import numpy as np
import pytest

import anygpu
from anygpu.session import recovery as supervisor
from tests.checking import assert_close, random
from tests.faults import driver
from tests.faults.driver import NO_DEVICE_MEMORY, NO_HOST_MEMORY, failing
from tests.faults.models import SUM, Layers

LAYERS = Layers()
INPUTS, RIGHT = LAYERS.case()
MB = 1 << 20
APIS = ["vulkan", "slangpy-vulkan"]


def on_cpu():
    return pytest.warns(anygpu.FallbackWarning, match="on the CPU.*out of memory")


@pytest.mark.parametrize("name", driver.FALLIBLE)
def test_any_call_may_fail_and_nothing_is_spoilt_or_leaked(own, name):
    anygpu.Session(LAYERS.model, own).run(INPUTS)  # which tests the meta-commands
    with driver.counting(own, name) as counts:
        anygpu.Session(LAYERS.model, own).run(INPUTS)
    assert counts[name]
    for call in {0, counts[name] // 2, counts[name] - 1}:
        with anygpu.Session(LAYERS.model, own, fallback=False) as session:
            with failing(own, name, NO_HOST_MEMORY, [call]):
                try:
                    assert_close(session.run(INPUTS)["y"], RIGHT)
                except anygpu.OutOfMemoryError as error:
                    assert f"vk{name} failed" in str(error)
            assert_close(session.run(INPUTS)["y"], RIGHT)
    gc.collect()  # an error from another thread is in a cycle
    own._queue.run([])
    own._queue.trim()
    assert own.memory_used == 0


def test_the_run_finishes_on_the_cpu_and_the_next_is_on_the_gpu(own):
    session = anygpu.Session(LAYERS.model, own)
    with failing(own, "AllocateMemory", NO_DEVICE_MEMORY), on_cpu():
        assert_close(session.run(INPUTS)["y"], RIGHT)
    assert session.report().device == "cpu"
    assert_close(session.run(INPUTS)["y"], RIGHT)
    assert session.report().dispatches and not session.report().fallbacks


def test_a_gpu_that_stays_full_is_tried_less_often(own, monkeypatch):
    monkeypatch.setattr(supervisor, "_SHARE_FOR_ATTEMPTS", 1e-9)
    session = anygpu.Session(LAYERS.model, own)
    with failing(own, "AllocateMemory", NO_DEVICE_MEMORY), on_cpu():
        for _ in range(3):
            session.run(INPUTS)
    assert_close(session.run(INPUTS)["y"], RIGHT)
    assert session.report().device == "cpu"
    session._supervisor._next_attempt = 0
    session.run(INPUTS)
    assert session.report().dispatches


@pytest.mark.parametrize("fallback", [True, False])
def test_a_state_keeps_its_values(own, fallback):
    session = anygpu.Session(SUM, own, fallback=fallback)
    state, x = anygpu.State({"after": "before"}), random(500)
    session.run({"x": x, "before": 0 * x}, state)
    session.run({"x": x}, state)
    with failing(own, "QueueSubmit", NO_DEVICE_MEMORY, [0, 1]):
        if fallback:
            with on_cpu():
                assert_close(session.run({"x": x}, state)["y"], 6 * x)
        else:
            with pytest.raises(anygpu.OutOfMemoryError):
                session.run({"x": x}, state)
            assert_close(session.run({"x": x}, state)["y"], 6 * x)
    assert_close(session.run({"x": x}, state)["y"], 8 * x)
    assert session.report().dispatches


@pytest.mark.parametrize("api", APIS)
def test_the_limit_holds(open_device, api):
    device, held = open_device(api, "8M"), []
    with pytest.raises(anygpu.OutOfMemoryError, match="memory limit of 8,388,608"):
        for size in np.random.default_rng(0).integers(1, MB // 4, 1000):
            held.append(device.buffer(size))
            assert device.memory_used <= 8 * MB
    assert sum(x.size for x in held) > 7 * MB
    held.clear()
    array = random(7 * MB // 4)  # which leaves less room than a transfer would like
    assert_close(device.tensor(array).numpy(), array)


@pytest.mark.parametrize("api", APIS)
def test_only_the_run_that_passes_the_limit_leaves_the_gpu(open_device, api):
    device, wide = open_device(api, "8M"), Layers(hidden=1024)
    lenient, strict = (anygpu.Session(wide.model, device, fallback=x) for x in (True, False))
    small, large = wide.case(300), wide.case(2100)
    with pytest.raises(anygpu.OutOfMemoryError, match="memory limit"):
        strict.run(large[0])
    with on_cpu():
        assert_close(lenient.run(large[0])["y"], large[1])
    for session in (lenient, strict):
        assert_close(session.run(small[0])["y"], small[1])
        assert session.report().dispatches


def test_idle_scratch_gives_way(open_device):
    device, wide = open_device(memory_limit="8M"), Layers(hidden=1024)
    session, (inputs, right) = anygpu.Session(wide.model, device, fallback=False), wide.case(1200)
    session.run(inputs)
    assert device.memory_used > 5 * MB
    device.buffer(6 * MB)
    assert_close(session.run(inputs)["y"], right)


@pytest.mark.parametrize(
    ("given", "size"),
    [(3 * MB, 3 * MB), (np.int64(3 * MB), 3 * MB), ("3m", 3 * MB), ("0.25 GiB", 256 * MB)],
)
def test_a_limit_is_bytes_or_has_a_unit(given, size):
    with pytest.raises(anygpu.OutOfMemoryError, match=f"limit of {size:,}"):
        anygpu.Device("vulkan", memory_limit=given).buffer(size + 1)


@pytest.mark.parametrize("given", [4, 0, -MB, 0.5, True, "lots", "2T", "inf"])
def test_a_bad_limit_is_named(given, monkeypatch):
    with pytest.raises(anygpu.InputError, match="memory_limit must be at least 1M"):
        anygpu.Device("vulkan", memory_limit=given)
    monkeypatch.setenv("ANYGPU_MEMORY_LIMIT", str(given))
    with pytest.raises(anygpu.InputError, match="ANYGPU_MEMORY_LIMIT must be"):
        anygpu.Session(LAYERS.model, "vulkan")


def test_the_variable_limits_a_session(monkeypatch):
    monkeypatch.setenv("ANYGPU_MEMORY_LIMIT", "3M")
    heavy = Layers(1024, 1024)
    (inputs, right), session = heavy.case(), anygpu.Session(heavy.model, "vulkan")
    with on_cpu():
        assert_close(session.run(inputs)["y"], right)
    with warnings.catch_warnings(action="error"):
        assert_close(anygpu.Session(LAYERS.model, "vulkan").run(INPUTS)["y"], RIGHT)
