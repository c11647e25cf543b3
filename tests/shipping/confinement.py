"""Runs a program as an installed one is run: it cannot write where it lies, and has no network."""

import contextlib
import functools
import os
import stat
import subprocess
import sys
import warnings

# An ordinary user in a namespace of its own, for whom permissions hold even if we are root.
UNSHARE = ["unshare", "--user", "--net", "--map-user=54321", "--map-group=54321"]
PROBE = """
import os
assert len(open("/proc/net/route").readlines()) <= 1, "it has a route"
assert not os.access(".", os.W_OK)
"""


@functools.cache
def prefix():
    """Containers often forbid namespaces. Then only `read_only`'s comparison holds root back."""
    with contextlib.suppress(OSError):
        if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0:
            return UNSHARE
    warnings.warn("there are no user namespaces, so the network stays connected", stacklevel=2)
    return []


def _tree(folder):
    return {path: path.lstat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


@contextlib.contextmanager
def read_only(folder):
    """Fails if anything in the folder has changed by the end."""
    modes = {path: path.stat().st_mode for path in _tree(folder) if not path.is_symlink()}
    for path, mode in modes.items():
        path.chmod(mode & ~(stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH))
    try:
        if prefix():
            subprocess.run([*prefix(), sys.executable, "-c", PROBE], cwd=folder, check=True)
        before = _tree(folder)
        yield
        assert _tree(folder) == before
    finally:
        for path, mode in modes.items():
            path.chmod(mode)


def run(command, folder, **variables):
    """With the folder as its home and its working folder, and nothing of ours but the driver."""
    kept = ("VK_", "GALLIVM_", "LD_LIBRARY_PATH", "PATH")
    environment = {name: x for name, x in os.environ.items() if name.startswith(kept)}
    environment |= {"HOME": str(folder), "TMPDIR": str(folder), "LC_ALL": "C.UTF-8"} | variables
    return subprocess.run(
        [*prefix(), *command],
        cwd=folder,
        env={name: x for name, x in environment.items() if x is not None},
        capture_output=True,
        text=True,
        timeout=600,
    )
