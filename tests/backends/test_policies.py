"""Which API a policy takes on each system, and the self-test. Every GPU here is this machine's."""

import dataclasses
import subprocess
import sys

import pytest

import anygpu
from anygpu.backends import dxgi
from anygpu.backends.base import Copy, Dispatch
from anygpu.backends.slangpy import adapter as slangpy
from anygpu.backends.slangpy.backend import SlangPyBackend
from anygpu.runtime.device import choice, examination, opening
from anygpu.runtime.device.self_test import self_test
from tests.checking import check, random
from tests.ort.test_adapters import BASIC, GEFORCE, IRIS, display, vulkan


@dataclasses.dataclass(frozen=True)
class Gpu(slangpy.Adapter):
    """SlangPy's Vulkan device under another name. `drops` are the commands that it loses."""

    drops: type | tuple = ()
    refusal: str = ""

    def open(self, without, *_):
        if self.refusal:
            raise anygpu.DeviceError(self.refusal)
        backend = SlangPyBackend(slangpy_device(), without, self)
        record = backend.record
        backend.record = lambda work: record([x for x in work if not isinstance(x, self.drops)])
        return backend


def slangpy_device():
    return slangpy.adapters("vulkan")[0].open(()).device


def gpu(name, kind="discrete", **faults):
    real = slangpy.adapters("vulkan")[0]
    info = dataclasses.replace(real.info, id=name, api=name.split(":")[0], name="GPU", kind=kind)
    return Gpu(real.target, real.luid, info, real.limits, **faults)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Returns the list of the APIs that have been asked for their devices."""

    def make(system, *gpus):
        asked = []

        def adapters(api):
            asked.append(api)
            return [each for each in gpus if each.info.api == api]

        monkeypatch.setattr(choice, "_adapters", adapters)
        monkeypatch.setattr(choice, "_preferred", lambda: choice._PREFERRED[system])
        return asked

    slangpy_device()  # so that its shaders stay in the usual cache
    monkeypatch.delenv("ANYGPU_DEVICE", raising=False)
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(opening, "_opened", {})
    monkeypatch.setattr(opening, "_verdicts", {})
    return make


def test_windows_takes_a_hardware_vulkan_driver_and_asks_no_other_api(machine):
    asked = machine("win32", gpu("d3d12:0"), gpu("vulkan:0", "integrated"))
    assert anygpu.Device().info.id == "vulkan:0"
    assert asked == ["vulkan"]


@pytest.mark.parametrize(("policy", "expected"), [("auto", "d3d12:1"), ("min-power", "d3d12:0")])
def test_windows_takes_direct3d_otherwise(machine, policy, expected):
    machine("win32", gpu("vulkan:0", "software"), gpu("d3d12:0", "integrated"), gpu("d3d12:1"))
    device = anygpu.Device(policy)
    assert device.info.id == expected
    check(device, lambda x: x + x, random(5))


def test_no_policy_takes_warp(machine):
    machine("win32", gpu("d3d12:0", "software"))
    with pytest.warns(anygpu.FallbackWarning, match="software driver, which device='d3d12' would"):
        assert anygpu.Device().info.id == "cpu"


def test_macos_takes_metal(machine):
    machine("darwin", gpu("vulkan:0"), gpu("metal:0", "integrated"))
    assert anygpu.Device().info.id == "metal:0"


FAULTS = {
    "a kernel gave wrong results": {"drops": Dispatch},
    "a copy gave wrong bytes": {"drops": Copy},
    "the driver is asleep": {"refusal": "the driver is asleep"},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_device_that_fails_is_passed_over_with_a_warning(machine, fault):
    machine("win32", gpu("vulkan:0", **FAULTS[fault]), gpu("d3d12:0"))
    message = rf"vulkan:0 \(GPU\) fails its self-test: {fault}"
    with pytest.warns(anygpu.FallbackWarning, match=f"{message}, so d3d12:0 runs in its place"):
        assert anygpu.Device().info.id == "d3d12:0"
    with pytest.raises(anygpu.DeviceError, match=message):
        anygpu.Device("vulkan")


def test_the_cpu_is_left_when_all_fail(machine):
    machine("darwin", gpu("metal:0", drops=Dispatch))
    with pytest.warns(anygpu.FallbackWarning, match="on the CPU: metal:0 .* fails its self-test"):
        assert anygpu.Device().info.id == "cpu"


def test_a_verdict_outlasts_the_process_but_not_the_driver(machine, monkeypatch):
    machine("darwin", good := gpu("metal:0"))
    anygpu.Device()
    opening._verdicts.clear()
    monkeypatch.setattr(examination, "self_test", lambda queue: "it ran again")
    anygpu.Device()
    machine("darwin", dataclasses.replace(good, info=dataclasses.replace(good.info, driver="new")))
    with pytest.raises(anygpu.DeviceError, match="it ran again"):
        anygpu.Device("metal")


def test_a_device_that_could_not_be_opened_is_tried_again(machine):
    machine("darwin", gpu("metal:0", refusal="busy"))
    with pytest.raises(anygpu.DeviceError, match="busy"):
        anygpu.Device("metal")
    machine("darwin", gpu("metal:0"))
    assert anygpu.Device("metal").info.id == "metal:0"


def listed(api=None):
    return [info.id for info in anygpu.devices(api)]


def test_windows_lists_each_gpu_once(machine, monkeypatch):
    twin = gpu("vulkan:0")
    object.__setattr__(twin, "property", vulkan(GEFORCE, 2)[1].get)
    machine("win32", twin, gpu("d3d12:0"), gpu("d3d12:1"), gpu("d3d12:2", "software"))
    displays = [display("Iris", 1, IRIS), display("RTX", 2, GEFORCE), display("Basic", 3, BASIC)]
    monkeypatch.setattr(dxgi, "display_adapters", lambda: displays)
    assert listed() == ["vulkan:0", "d3d12:0"]
    assert listed("d3d12") == ["d3d12:0", "d3d12:1", "d3d12:2"]


def test_macos_lists_each_gpu_once(machine):
    machine("darwin", gpu("metal:0"))
    assert listed() == ["metal:0"]
    machine("darwin", gpu("metal:0"), gpu("vulkan:0"))
    assert (listed(), listed("metal")) == (["vulkan:0"], ["metal:0"])


def test_an_unknown_api_is_named():
    with pytest.raises(anygpu.InputError, match=r"unknown API 'opengl'.*d3d12"):
        anygpu.devices("opengl")


def test_slangpy_is_not_imported_where_vulkan_serves():
    program = (
        "import sys, anygpu; anygpu.devices(); anygpu.Device('vulkan').tensor([1.0]).numpy(); "
        "sys.exit('slangpy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_self_test_sees_a_stale_result(machine):
    """A wait that ends too soon leaves the outputs of the run before."""
    machine("darwin", gpu("metal:0"))
    queue = anygpu.Device()._queue
    submit, seen = queue.backend.submit, {}

    def only_once(recording):
        if recording not in seen:
            seen[recording] = submit(recording)
        return seen[recording]

    queue.backend.submit = only_once
    assert self_test(queue) == "a kernel gave wrong results"
