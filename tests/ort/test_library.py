"""The shared library that is written from Python."""

import ctypes
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

import anygpu
from anygpu.ort.native import library, machine_code

# As many arguments as the real one has, so that some are on the stack on Windows.
CREATE = ctypes.CFUNCTYPE(ctypes.c_size_t, *[ctypes.c_size_t] * 6)
REGISTER = """
import ctypes, os, sys
import onnxruntime
from anygpu.ort.native import library

if "without-memfd" in sys.argv:
    library._in_memory = lambda image: "/proc/self/fd/absent"
vars(os).pop("memfd_create", None)  # as in conda's Python
names = set()

@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, *[ctypes.c_void_p] * 5)
def create(name, base, logger, factories, most, count):
    names.add(name.decode())
    ctypes.c_size_t.from_address(count).value = 0

with library.loadable(ctypes.cast(create, ctypes.c_void_p).value) as path:
    onnxruntime.register_execution_provider_library(sys.argv[1], path)
print(*names)
"""


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """An empty cache and an empty temporary folder, for other processes."""
    cache, temporary = tmp_path / "кэш é", tmp_path / "临时 é"
    temporary.mkdir()
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(cache))
    monkeypatch.setenv("TMPDIR", str(temporary))
    return cache, temporary


@pytest.fixture
def unloaded():
    library._library.cache_clear()
    yield
    library._library.cache_clear()


def register(name, *options):
    command = [sys.executable, "-c", REGISTER, name, *options]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    return result.stdout.strip() if result.returncode == 0 else result.stderr


def ours(folder):
    return list(folder.glob("*anygpu*"))


def address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def test_create_goes_to_the_function_of_its_block():
    seen = []
    for result in (2**63 + 1, 7):
        function = CREATE(lambda *arguments, result=result: seen.append(arguments) or result)
        with library.loadable(address(function)) as path:
            create = CREATE(("CreateEpFactories", ctypes.CDLL(path)))
            assert create(1, 2, 3, 4, 5, 2**40) == result
    assert create(1, 2, 3, 4, 5, 6) == 0
    assert seen == [(1, 2, 3, 4, 5, 2**40)] * 2


def test_release_and_returns_zero_give_a_whole_word_of_zeros():
    with library.loadable(0) as path:
        release = CREATE(("ReleaseEpFactory", ctypes.CDLL(path)))
    assert release(*[2**64 - 1] * 6) == 0
    assert CREATE(library.returns_zero())(*[2**64 - 1] * 6) == 0


def test_processes_at_once_share_at_most_one_file(folders):
    cache, temporary = folders
    names = ["first", "second", "third"]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(register, names)) == names
    assert len(ours(cache)) == (1 if sys.platform == "win32" else 0)
    assert not ours(temporary)


def test_a_damaged_file_is_replaced(folders):
    cache, _ = folders
    assert register("first", "without-memfd") == "first"
    (file,) = ours(cache)
    intact = file.read_bytes()
    file.write_bytes(intact[:100])
    assert register("second", "without-memfd") == "second"
    assert [each.read_bytes() for each in ours(cache)] == [intact]


def test_a_cache_that_cannot_be_written(folders):
    cache, temporary = folders
    cache.touch()
    outcome = register("first", "without-memfd")
    if sys.platform == "win32":
        assert (outcome, len(ours(temporary))) == ("first", 1)
    else:
        assert "UnsupportedError: cannot load" in outcome and "ANYGPU_CACHE_DIR" in outcome


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot delete a loaded DLL")
def test_a_file_that_was_deleted_while_loaded_is_written_again(folders, monkeypatch, unloaded):
    cache, _ = folders
    monkeypatch.setattr(library, "_in_memory", lambda image: "/proc/self/fd/absent")
    zero = CREATE(library.returns_zero())
    shutil.rmtree(cache)
    function = CREATE(lambda *_: 5)
    with library.loadable(address(function)) as path:
        assert list(map(str, ours(cache))) == [path]
        assert CREATE(("CreateEpFactories", ctypes.CDLL(path)))(*range(6)) == 5
    assert zero(*range(6)) == 0


@pytest.mark.parametrize("platform", ["macosx-14.0-arm64", "linux-riscv64", "win32"])
def test_other_platforms_are_refused(monkeypatch, unloaded, platform):
    monkeypatch.setattr(sysconfig, "get_platform", lambda: platform)
    with pytest.raises(anygpu.UnsupportedError, match=f"Linux or Windows.*{platform}"):
        library.returns_zero()


def test_arm64_code_is_what_an_assembler_gives():
    """From LLVM: `ldr x16, .+0x2000; br x16`, and `mov x0, #0; ret`."""
    text, functions = machine_code.assemble(machine_code.Processor.ARM64, 0x1000, 0x3000)
    code = {name: text[at - 0x1000 :][:8].hex(" ", 4) for name, at in functions.items()}
    assert code == {
        "CreateEpFactories": "10000158 00021fd6",
        "ReleaseEpFactory": "000080d2 c0035fd6",
    }
