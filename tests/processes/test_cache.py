"""Whatever happens to the disk cache costs only time."""

import dataclasses
import os
import shutil
import subprocess
import sys
import time

import pytest

import anygpu
from anygpu.backends import cache, crashes, slang
from anygpu.backends.base import Shader
from anygpu.backends.slangpy.shader_cache import ShaderCache
from anygpu.compiler import tuned
from anygpu.compiler.tuned import Tuned
from anygpu.kernels import registry
from anygpu.runtime.device import trust
from tests.processes import programs
from tests.shipping import confinement

# It prints how many shaders it has had to compile. Opening a device also stores a verdict.
WORK = """
    import numpy as np, anygpu
    from anygpu.backends import slang

    compiled, translate = [], slang.translate
    slang.translate = lambda *x: compiled.append(x) or translate(*x)
    device, graph = anygpu.Device(DEVICE), anygpu.Graph()
    x = graph.input("x", (5,))
    y = device.compile(graph, {"y": x * x})(x=np.arange(5, dtype=np.float32))["y"]
    assert y.tolist() == [0, 1, 4, 9, 16]
    device._queue.tuned.add({"a problem": "a kernel"})
    native = device._queue.backend.device
    print(len(compiled) if DEVICE == "vulkan" else native.shader_cache_stats.miss_count)
"""
KEY, OTHER = cache.key_of("one"), cache.key_of("other")


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


def replace_by(make):
    return lambda path: (path.unlink(), make(path))


def swap(path):
    cache.store(path.parent.name, OTHER, b"sealed, but for another key")
    path.with_name(OTHER).replace(path)


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "flipped": flip,
    "swapped": swap,
    "empty": lambda path: path.write_bytes(b""),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "longer": lambda path: path.write_bytes(path.read_bytes() + b"\0"),
    "a folder": replace_by(os.mkdir),
}
if sys.platform != "win32":
    DAMAGE["a pipe"] = replace_by(os.mkfifo)
    DAMAGE["a link to itself"] = replace_by(lambda path: path.symlink_to(path))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compilations(process):
    status, out, err = programs.finish(process)
    assert (status, err) == (0, "")
    return int(out)


def work(device, **options):
    return compilations(programs.start(WORK, device=device, **options))


def entries(folder):
    return sorted(folder.glob("*/*"))


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_absent_and_is_written_again(folder, damage):
    cache.store("shaders", KEY, b"code" * 99)
    DAMAGE[damage](folder / "shaders" / KEY)
    assert cache.load("shaders", KEY) is None
    cache.store("shaders", KEY, b"new")
    assert cache.load("shaders", KEY) == (None if damage == "a folder" else b"new")
    assert entries(folder) == [folder / "shaders" / KEY]


@pytest.mark.parametrize(
    ("device", "kinds"),
    [("vulkan", {"shaders", "pipelines"}), ("slangpy-vulkan", {"slangpy"})],
    ids=["vulkan", "slangpy"],
)
def test_processes_fill_a_cache_together_and_survive_its_damage(folder, device, kinds):
    racing = [programs.start(WORK, device=device) for _ in range(2)]
    assert sum(map(compilations, racing)) > 0
    assert {path.parent.name for path in entries(folder)} == {*kinds, "verdicts", "tuning"}
    assert all(cache.load(path.parent.name, path.name) is not None for path in entries(folder))
    assert work(device) == 0

    damages = list(DAMAGE.values())
    for kind in folder.iterdir():
        for number, path in enumerate(list(kind.iterdir())):
            damages[number % len(damages)](path)
    assert work(device) > 0


def test_a_process_that_is_killed_as_it_writes_leaves_the_old_entry(folder):
    cache.store("shaders", KEY, b"old")
    program = f"""
        import os
        from anygpu.backends import cache
        os.replace = lambda *_: os._exit(9)
        cache.store("shaders", {KEY!r}, b"new")
    """
    assert programs.run(program)[0] == 9
    assert cache.load("shaders", KEY) == b"old"

    (left,) = folder.glob("shaders/tmp*")
    cache._trim(left.parent)
    assert left.exists(), "its writer might still be alive"
    os.utime(left, (0, 0))
    cache._trim(left.parent)
    assert entries(folder) == [folder / "shaders" / KEY]


def test_a_reader_never_sees_part_of_what_others_write(folder):
    program = f"""
        import os
        from anygpu.backends import cache
        for number in range(200):
            cache.store("shaders", {KEY!r}, bytes([number]) * 50_000)
            data = cache.load("shaders", {KEY!r})
            assert (data is None and os.name == "nt") or data == data[:1] * 50_000
    """
    for process in [programs.start(program) for _ in range(3)]:
        assert programs.finish(process) == (0, "", "")
    assert len(entries(folder)) == 1


def test_the_entries_that_were_used_last_stay_within_the_limit(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 100_000)
    keys = [cache.key_of(number) for number in range(30)]
    cache.store("tuning", KEY, b"{}")
    (folder / "shaders").mkdir()
    (theirs := folder / "shaders/notes.txt").write_bytes(bytes(200_000))
    os.utime(theirs, (0, 0))
    for number, key in enumerate(keys):
        cache.store("shaders", key, bytes(9_968))
        os.utime(folder / "shaders" / key, (1000 + number,) * 2)
        assert cache.load("shaders", keys[0])
    kept = {path.name for path in folder.glob("shaders/*")}
    assert kept == {keys[0], *keys[-10:], theirs.name}
    assert cache.load("tuning", KEY) == b"{}"


@pytest.mark.parametrize("change", ["driver", "kernels"])
def test_what_was_measured_with_another_driver_or_version_is_not_used(device, monkeypatch, change):
    backend, metacommand = device._queue.backend, registry.named("cooperative_product")

    def remembered():
        return Tuned(backend.info).known, trust.Trust(device._queue).presumed(metacommand)

    Tuned(backend.info).add({"a problem": "a kernel"})
    cache.store("verdicts", trust.Trust(device._queue)._key(metacommand), b"wrong results")
    assert remembered() == ({"a problem": "a kernel"}, False)
    if change == "driver":
        monkeypatch.setattr(backend, "info", dataclasses.replace(backend.info, driver="newer"))
    else:
        for module in (tuned, trust):
            monkeypatch.setattr(module, "kernels_version", lambda: "newer")
    assert remembered() == ({}, True)


def test_another_compiler_gets_shaders_and_pipelines_of_its_own(folder, monkeypatch):
    pipelines, translate = anygpu.Device("vulkan")._queue.backend._pipelines, slang.translate
    shader, before = Shader("[numthreads(1, 1, 1)] void run() {}"), set(entries(folder))
    pipelines._load(shader)
    monkeypatch.setattr(slang, "compiler_identity", lambda: "newer")
    other = shader.source.replace("(1,", "(2,")
    monkeypatch.setattr(slang, "translate", lambda _, format: translate([other], format))
    pipelines._load(shader)
    kinds = sorted(path.parent.name for path in set(entries(folder)) - before)
    assert kinds == ["pipelines", "pipelines", "shaders", "shaders"]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_record_of_a_death_does_not_cost_the_gpu(folder, damage):
    (folder / "crashes").mkdir(parents=True)
    (path := crashes._new_path(crashes._key("gpu"))).write_bytes(b"first try\n")
    DAMAGE[damage](path)
    assert crashes.reason_to_avoid("it", "gpu") is None
    with crashes.watching("gpu"):
        assert crashes.reason_to_avoid("it", "gpu") is None


def test_a_machine_that_shares_the_cache_is_not_blamed_for_anothers_crash(monkeypatch):
    with pytest.raises(crashes.Avoided), crashes.watching("gpu"):
        raise OSError("exception: access violation")
    assert crashes.reason_to_avoid("it", "gpu")
    monkeypatch.setattr(crashes.socket, "gethostname", lambda: "another")
    assert crashes.reason_to_avoid("it", "gpu") is None


def test_slangpys_copies_are_removed_once_their_processes_have_gone(folder):
    dead, opening = (ShaderCache("gpu").unpack() for _ in range(2))
    os.utime(dead, (time.time() - 3600,) * 2)
    (own := ShaderCache("gpu")).unpack()
    own.hide(is_used=False)
    assert entries(folder) == [opening]


def full_disk(folder):
    """A prefix that mounts a full file system there, for the command alone."""
    script = 'mount -t tmpfs -o size=16k none "$0" && head -c 16k /dev/zero > "$0/x" && exec "$@"'
    prefix = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, folder]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("there are no user namespaces")
    return prefix


@pytest.mark.parametrize(
    "device", ["vulkan", pytest.param("slangpy-vulkan", marks=pytest.mark.slow)]
)
def test_a_full_disk(folder, device):
    folder.mkdir()
    work(device, prefix=full_disk(folder))


@pytest.mark.skipif(sys.platform != "linux", reason="it needs unshare")
def test_a_read_only_cache_is_still_read(folder):
    assert work("vulkan") > 0
    if not confinement.prefix() and os.geteuid() == 0:
        pytest.skip("there are no user namespaces, and permissions do not hold for root")
    with confinement.read_only(folder):
        assert work("vulkan", prefix=confinement.prefix()) == 0
