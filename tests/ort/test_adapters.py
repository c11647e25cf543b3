"""DirectML's `device_id`, on machines that are made up and on this one."""

import sys
from types import SimpleNamespace

import pytest

import anygpu
from anygpu.backends.dxgi import DisplayAdapter, display_adapters
from anygpu.ort import adapters

GEFORCE, IRIS, BASIC, LAVAPIPE = (0x10DE, 0x2684), (0x8086, 0x9A49), (0x1414, 0x8C), (0x10005, 0)
DOZEN = 23


def display(name, luid, pci):
    return DisplayAdapter(name, luid.to_bytes(8, "little"), pci, is_software=pci == BASIC)


def vulkan(pci, luid=None, kind="discrete", driver=0):
    return kind, {
        "vendorID": pci[0],
        "deviceID": pci[1],
        "driverID": driver,
        "deviceLUIDValid": luid is not None,
        "deviceLUID": (luid or 0).to_bytes(8, "little"),
    }


@pytest.fixture
def machine(monkeypatch):
    def make(displays, devices):
        found = [
            SimpleNamespace(
                info=SimpleNamespace(id=f"vulkan:{index}", name=f"GPU {index}", kind=kind),
                property=properties.__getitem__,
            )
            for index, (kind, properties) in enumerate(devices)
        ]

        def listed():
            if not found:
                raise anygpu.DeviceError("no Vulkan driver is installed")
            return found

        monkeypatch.setattr(adapters, "adapters", listed)
        monkeypatch.setattr(adapters, "choose", lambda name, wished: None)
        monkeypatch.setattr(adapters, "display_adapters", lambda: displays)

    return make


@pytest.mark.parametrize(
    ("second", "devices", "expected"),
    [
        pytest.param(IRIS, [vulkan(IRIS, 2), vulkan(GEFORCE, 1)], [1, 0], id="by LUID"),
        pytest.param(GEFORCE, [vulkan(GEFORCE, 2), vulkan(GEFORCE, 1)], [1, 0], id="twins by LUID"),
        pytest.param(IRIS, [vulkan(IRIS), vulkan(GEFORCE)], [1, 0], id="by PCI ids"),
        pytest.param(IRIS, [vulkan(IRIS, 8), vulkan(GEFORCE, 9)], [1, 0], id="unknown LUIDs"),
        pytest.param(GEFORCE, [vulkan(GEFORCE), vulkan(GEFORCE)], [0, 1], id="twins in order"),
        pytest.param(GEFORCE, [vulkan(GEFORCE, 2), vulkan(GEFORCE)], [1, 0], id="LUID first"),
        pytest.param(
            IRIS,
            [vulkan(GEFORCE, 1, driver=DOZEN), vulkan(IRIS, 2, driver=DOZEN), vulkan(GEFORCE, 1)],
            [2, 1],
            id="Dozen last",
        ),
    ],
)
def test_windows_counts_in_the_order_of_dxgi(machine, second, devices, expected):
    machine([display("First", 1, GEFORCE), display("Second", 2, second)], devices)
    assert [adapters.device_for(0), adapters.device_for(1)] == [f"vulkan:{i}" for i in expected]


@pytest.mark.parametrize(
    ("device_id", "problem"),
    [(2, "cannot be used"), (3, "is out of range"), (-2, "is out of range")],
)
def test_a_refusal_lists_the_adapters(machine, device_id, problem):
    displays = [display("Iris", 1, IRIS), display("RTX", 2, GEFORCE), display("Basic", 3, BASIC)]
    machine(displays, [vulkan(GEFORCE, 2), vulkan(BASIC, 3, driver=DOZEN)])
    with pytest.raises(anygpu.DeviceError) as caught:
        adapters.device_for(device_id)
    assert str(caught.value) == (
        f"device_id {device_id} {problem}; this machine has 0: Iris (d3d12:0), "
        "1: RTX (vulkan:0), 2: Basic (a software adapter)"
    )


def test_a_gpu_without_vulkan_runs_on_direct3d(machine):
    machine([display("RTX", 1, GEFORCE), display("Iris", 2, IRIS)], [vulkan(GEFORCE, 1)])
    assert [adapters.device_for(0), adapters.device_for(1)] == ["vulkan:0", "d3d12:1"]
    machine([display("Iris", 1, IRIS)], [])
    assert adapters.device_for(0) == "d3d12:0"


def test_so_does_one_whose_vulkan_driver_fails(machine, monkeypatch):
    def failing(name, wished):
        raise anygpu.DeviceError(f"{name} fails its self-test")

    machine([display("Iris", 1, IRIS), display("RTX", 2, GEFORCE)], [vulkan(GEFORCE, 2)])
    monkeypatch.setattr(adapters, "choose", failing)
    with pytest.warns(anygpu.FallbackWarning, match="vulkan:0 fails its self-test, so d3d12:1"):
        assert adapters.device_for(1) == "d3d12:1"


def test_without_dxgi_only_hardware_counts(machine):
    machine([], [vulkan(LAVAPIPE, kind="software"), vulkan(IRIS), vulkan(GEFORCE)])
    assert [adapters.device_for(0), adapters.device_for(1)] == ["vulkan:1", "vulkan:2"]
    with pytest.raises(anygpu.DeviceError, match=r"has 0: GPU 1 \(vulkan:1\), 1: GPU 2"):
        adapters.device_for(2)


@pytest.mark.parametrize("displays", [[], [display("Basic", 1, BASIC)]])
@pytest.mark.parametrize("devices", [[], [vulkan(LAVAPIPE, kind="software")]])
def test_without_a_gpu_only_zero_passes(machine, displays, devices):
    machine(displays, devices)
    assert adapters.device_for(0) is None
    with pytest.raises(anygpu.DeviceError, match="device_id 1 is out of range"):
        adapters.device_for(1)


def test_this_machine():
    gpus = [each.id for each in anygpu.devices() if each.kind != "software"]
    assert adapters.device_for(0) in (gpus or [None])


def test_dxgi_describes_the_adapters_of_windows_only():
    found = display_adapters()
    assert bool(found) == (sys.platform == "win32")
    assert len({each.luid for each in found}) == len(found)
    assert all(each.name and each.pci[0] and any(each.luid) for each in found)
