"""Choosing devices, trusting meta-commands, and the disk cache."""

import dataclasses

import numpy as np
import pytest

import anygpu
from anygpu.backends import cache, slang
from anygpu.kernels import registry
from anygpu.ops import norms
from anygpu.runtime.device import choice
from tests.checking import check, random


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_devices_are_listed_and_opened_by_id():
    first = anygpu.devices()[0]
    assert (first.id, first.api) == ("vulkan:0", "vulkan")
    assert anygpu.Device("vulkan:0").info == first


def pretend(monkeypatch, *kinds):
    def adapter(index, kind):
        info = dataclasses.replace(choice.CPU, id=f"vulkan:{index}", kind=kind)
        return type("Adapter", (), {"info": info})

    monkeypatch.delenv("ANYGPU_DEVICE", raising=False)
    monkeypatch.setattr(choice.opening, "fault", lambda *_: None)
    monkeypatch.setattr(choice, "adapters", lambda: [adapter(*pair) for pair in enumerate(kinds)])


def test_policies(monkeypatch):
    pretend(monkeypatch, "software", "integrated", "discrete")
    chosen = [choice.choose(spec).info.kind for spec in ("auto", "min-power", "vulkan", "vulkan:0")]
    assert chosen == ["discrete", "integrated", "discrete", "software"]
    monkeypatch.setenv("ANYGPU_DEVICE", "vulkan:1")
    assert choice.choose("auto").info.kind == "integrated"


def test_a_policy_never_picks_a_software_driver(monkeypatch):
    pretend(monkeypatch, "software")
    with pytest.warns(anygpu.FallbackWarning, match="only a software driver"):
        assert anygpu.Device("auto").info.id == "cpu"


@pytest.mark.parametrize("spec", ["vulkan:99", "tpu", "metal"])
def test_a_missing_device_is_named(spec):
    with pytest.raises(anygpu.Error, match=spec):
        anygpu.Device(spec)


def test_a_wrong_metacommand_is_passed_over(device, empty_cache, monkeypatch):
    portable = registry.implementations(norms.SOFTMAX)[-1]

    def doubling(problem):
        """Right but for its epilogue, as a driver's fault might be."""
        wrong = dataclasses.replace(problem, root=problem.root * 2)
        return portable.offer(wrong)

    def sample(graph):
        return [anygpu.ops.softmax(graph.input("x", (3, 8)))]

    monkeypatch.setitem(registry._IMPLEMENTATIONS, norms.SOFTMAX, [portable])
    registry.metacommand(norms.SOFTMAX, sample=sample)(doubling)
    with pytest.warns(anygpu.FallbackWarning, match="doubling.*wrong results"):
        (dispatch,) = check(device, anygpu.ops.softmax, random(4, 8))
    assert not dispatch.metacommand


SOURCE = '[shader("compute")] [numthreads(1, 1, 1)] void run() {}'


def test_a_cached_shader_is_not_compiled_again(empty_cache, monkeypatch):
    code = slang.to_spirv(SOURCE)
    monkeypatch.setattr(slang, "translate", None)
    assert slang.to_spirv(SOURCE) == code


def test_a_damaged_cache_costs_only_time(device, empty_cache):
    def work():
        check(anygpu.Device("vulkan"), lambda x: x * np.float32(3) - x[::-1], random(11))

    work()
    files = [path for path in empty_cache.rglob("*") if path.is_file()]
    assert {path.parent.name for path in files} == {"shaders", "pipelines"}
    for path in files:
        path.write_bytes(path.read_bytes()[:-9])
        assert cache.load(path.parent.name, path.name) is None
    work()


def test_a_cache_that_cannot_be_written_costs_only_time(empty_cache, monkeypatch):
    (empty_cache / "file").touch()
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(empty_cache / "file" / "below"))
    assert slang.to_spirv(SOURCE)


def test_a_compile_error_is_typed():
    with pytest.raises(anygpu.CompileError, match="undefined"):
        slang.to_spirv(SOURCE.replace("{}", "{ missing(); }"))
