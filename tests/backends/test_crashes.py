"""The launch after one that died while it opened a device. The deaths are real."""

import ctypes
import os
import subprocess
import sys
import time

import pytest

import anygpu
from anygpu.backends import crashes
from anygpu.backends.vulkan import adapter as vulkan
from anygpu.runtime.device import choice, opening
from tests.backends.test_policies import gpu, machine  # noqa: F401
from tests.cli.conftest import cli  # noqa: F401

PRELUDE = """
import ctypes, os, signal, sys, threading
from anygpu.backends import crashes
if sys.platform != "win32":
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def crash(*_, **__):
    ctypes.PyDLL(None).strlen(None) if sys.platform != "win32" else os.abort()
"""
WAITING = "with crashes.watching('gpu'): print(flush=True); sys.stdin.read()"
CRASHING = "with crashes.watching('gpu'): crash()"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("ANYGPU_DEVICE", raising=False)
    monkeypatch.delenv("PYTHONFAULTHANDLER", raising=False)
    monkeypatch.setattr(crashes, "_loaded", set())
    monkeypatch.setattr(opening, "_verdicts", {})
    return tmp_path / "crashes"


def launch(program, *options):
    command = [sys.executable, *options, "-c", PRELUDE + program]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def waiting():
    command = [sys.executable, "-c", PRELUDE + WAITING]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


def kill(*processes):
    for process in processes:
        process.kill()
        process.communicate()


def is_avoided():
    return crashes.reason_to_avoid("it", "gpu") is not None


def crash_in(module, function):
    result = launch(
        f"import anygpu, {module}\n{module}.{function} = crash\nanygpu.Device('vulkan:0')"
    )
    assert result.returncode not in (0, 1), result.stderr


def test_a_driver_that_crashed_is_not_loaded_again(folder, monkeypatch):
    crash_in("anygpu.backends.vulkan.instance", "instance_functions")
    with monkeypatch.context() as patched:
        patched.setattr(vulkan, "shared_instance", None)
        with pytest.warns(anygpu.FallbackWarning, match="on the CPU: Vulkan's driver ended the"):
            assert anygpu.Device().info.id == "cpu"
        with pytest.warns(anygpu.FallbackWarning, match="so it is left out"):
            assert anygpu.devices() == []
        with pytest.raises(anygpu.DeviceError) as refusal:
            anygpu.Device("vulkan")
    assert f"delete {folder}" in str(refusal.value)

    (folder.parent / "new.json").write_text("{}")
    monkeypatch.setenv("VK_ADD_DRIVER_FILES", str(folder.parent / "new.json"))
    assert anygpu.devices()


@pytest.mark.parametrize(
    "place",
    [
        ("anygpu.backends.vulkan.adapter", "Adapter.create_device"),
        ("anygpu.runtime.device.examination", "self_test"),
    ],
)
def test_a_device_that_crashed_is_named_and_still_listed(place, cli):  # noqa: F811
    crash_in(*place)
    with pytest.raises(anygpu.DeviceError, match=r"vulkan:0 \(.*\) ended the process"):
        anygpu.Device("vulkan:0")
    assert anygpu.devices()[0].id == "vulkan:0"
    assert "ended the process" in cli("devices").err


def test_the_next_backend_runs_in_its_place(machine, monkeypatch):  # noqa: F811
    spare = gpu("d3d12:0")
    backend = spare.open((), False)  # it stands on Vulkan, which is about to be avoided
    object.__setattr__(spare, "open", lambda *_: backend)
    crash_in("anygpu.backends.vulkan.instance", "instance_functions")
    crashes._loaded.clear()
    machine("win32")
    monkeypatch.setattr(
        choice, "_adapters", lambda api: vulkan.adapters() if api == "vulkan" else [spare]
    )
    with pytest.warns(anygpu.FallbackWarning, match="ended the process .* so d3d12:0 runs in its"):
        assert anygpu.Device().info.id == "d3d12:0"


def test_a_crash_is_forgotten_with_an_update_or_in_time(folder, monkeypatch):
    launch(CRASHING)
    assert is_avoided() and is_avoided()
    assert crashes.reason_to_avoid("it", "the gpu with a new driver") is None
    with monkeypatch.context() as updated:
        updated.setattr(crashes, "__version__", "99")
        assert not is_avoided()
    [marker] = folder.iterdir()
    for days, expected in ((6, True), (8, False)):
        os.utime(marker, (time.time() - days * 86400,) * 2)
        assert is_avoided() == expected
    assert not marker.exists()


def test_a_new_driver_file_changes_the_installation(tmp_path, monkeypatch):
    (manifest := tmp_path / "driver.json").touch()
    monkeypatch.setenv("VK_ADD_DRIVER_FILES", str(manifest))
    before = crashes.installed.drivers()
    assert crashes.installed.drivers() == before
    os.utime(manifest, (1, 1))
    assert crashes.installed.drivers() != before


def test_processes_that_start_and_are_killed_together_blame_nothing(folder):
    processes = [waiting() for _ in range(3)]
    assert not is_avoided()
    with crashes.watching("gpu"):
        pass
    assert len(list(folder.iterdir())) == 3
    kill(*processes)
    assert not is_avoided()
    with crashes.watching("gpu"):
        pass
    assert not list(folder.iterdir())


def test_a_hang_counts_when_it_is_killed_twice_in_a_row():
    kill(waiting())
    second = waiting()
    assert not is_avoided()
    kill(second)
    assert is_avoided()


def test_an_applications_crash_handler_is_left_alone():
    program = "with crashes.watching('gpu'): pass\n" + CRASHING
    assert "Fatal Python error" in launch(program, "-X", "faulthandler").stderr
    assert not is_avoided()
    launch(CRASHING, "-X", "faulthandler")
    assert is_avoided()


ENDINGS = {
    "an exception": "with crashes.watching('gpu'): 1 / 0",
    "Ctrl-C": "with crashes.watching('gpu'): signal.raise_signal(signal.SIGINT)",
    "a later crash": "with crashes.watching('gpu'): pass\ncrash()",
    "an exit while a thread opens it": """
began = threading.Event()
def work():
    with crashes.watching('gpu'):
        began.set()
        threading.Event().wait()
threading.Thread(target=work, daemon=True).start()
began.wait()
sys.exit(3)""",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_other_endings_leave_nothing(folder, ending):
    assert launch(ENDINGS[ending]).returncode
    assert not list(folder.iterdir())


def test_a_crash_that_ctypes_catches_on_windows_counts():
    with pytest.raises(FileNotFoundError), crashes.watching("gpu"):
        open("a missing file").close()
    assert not is_avoided()
    with pytest.raises(anygpu.DeviceError, match="access violation"), crashes.watching("gpu"):
        if sys.platform == "win32":
            ctypes.cdll.msvcrt.strlen(None)
        raise OSError("exception: access violation reading 0x0000000000000000")
    assert is_avoided()


def test_a_cache_that_cannot_be_written_stops_nothing(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path / "file" / "below"))
    assert launch(CRASHING).returncode not in (0, 1)
    assert not is_avoided()
    assert anygpu.devices()
