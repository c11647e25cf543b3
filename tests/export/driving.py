"""Exports models, builds them with driver.c, and calls them through it."""

import enum
import hashlib
import os
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from filelock import FileLock

from anygpu import cli
from anygpu.export import project

HERE = Path(__file__).parent
OBJECTS = HERE.parents[1] / ".cache" / "export-objects"
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror"]
SANITIZED = [
    "-std=c11",
    "-g",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    *WARNINGS,
]
VALIDATED = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
}
_OPEN, _RUN, _CLOSE = range(3)

_HEADER = (Path(project.__file__).with_name("c") / "anygpu.h").read_text(encoding="utf-8")
Status = enum.IntEnum("Status", re.findall(r"^    ANYGPU_(\w+),", _HEADER, re.MULTILINE), start=0)


class Failure(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status.name}: {message}")
        self.status = status


def export(folder, *arguments):
    """As the command does."""
    cli.app(["export", "-o", str(folder), *map(str, arguments)], standalone_mode=False)
    return folder


def runtime_objects(folder, options):
    """They are built once for all tests."""
    sources = [folder / name for name in project.runtime_sources()]
    contents = [x.read_bytes() for x in sorted(folder.glob("anygpu*.[ch]"))]
    kept = OBJECTS / hashlib.sha256(repr((contents, options)).encode()).hexdigest()[:16]
    kept.mkdir(parents=True, exist_ok=True)
    objects = [kept / x.with_suffix(".o").name for x in sources]
    with FileLock(kept / "lock"):
        if not all(map(Path.exists, objects)):
            subprocess.run(["gcc", "-c", "-O1", *options, *sources], cwd=kept, check=True)
    return objects


def driver_arguments(folder):
    names = project.models_in(folder)
    models = f"-DMODELS(X)={' '.join(f'X({name})' for name in names)}"
    return ["-I", folder, models, HERE / "driver.c", *(folder / f"{x}.c" for x in names)]


def built(folder, options=SANITIZED):
    command = ["gcc", *options, *driver_arguments(folder), *runtime_objects(folder, options)]
    subprocess.run([*command, "-lm", "-rdynamic", "-o", folder / "driver"], check=True)
    return folder


def _field(value):
    if value is None or isinstance(value, int | np.integer):
        return struct.pack("<q", -1 if value is None else value)
    data = value if isinstance(value, bytes) else str(value).encode()
    return struct.pack("<q", len(data)) + data


class Driver:
    """A process with a folder's models. It must end well, and print nothing."""

    def __init__(self, folder, **variables):
        self.folder, self._slots = folder, iter(range(1, 256))
        self._printed = tempfile.TemporaryFile()  # noqa: SIM115
        # Drivers keep what they have allocated for their compilers.
        leaks = f"suppressions={HERE / 'leaks.txt'}:print_suppressions=0"
        if os.environ.get("ANYGPU_VALIDATE", "0") != "0":
            variables = VALIDATED | variables
        self._process = subprocess.Popen(
            [folder / ("driver.exe" if sys.platform == "win32" else "driver")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._printed,
            env=os.environ | {"LSAN_OPTIONS": leaks, "VKD3D_DEBUG": "none"} | variables,
        )
        self._sessions = []

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is None:
            for session in self._sessions:
                session.close()
        rest, _ = self._process.communicate()
        self._printed.seek(0)
        printed = (rest + self._printed.read()).decode(errors="replace")
        self._printed.close()
        sys.stderr.write(printed)
        assert kind or (self._process.returncode, printed) == (0, "")

    def read(self):
        (size,) = struct.unpack("<q", self._process.stdout.read(8))
        return self._process.stdout.read(size)

    def call(self, *fields):
        """Gives the failure, if any."""
        self._process.stdin.write(b"".join(map(_field, fields)))
        self._process.stdin.flush()
        status, message = Status(self.read()[0]), self.read().decode(errors="replace")
        return Failure(status, message) if status else None

    def open(self, name=None, device="vulkan", share=None, **options):
        names, slot = project.models_in(self.folder), next(self._slots)
        name = name or names[0]
        options = {"weights": self.folder / f"{name}.weights"} | options
        texts = map(options.get, ("weights", "cache", "without", "weights_data"))
        failure = self.call(
            _OPEN, slot, names.index(name), share.slot if share else 0, device, *texts
        )
        session = Session(self, slot, self.read().decode())
        if failure:
            raise failure
        self._sessions.append(session)
        return session


class Session:
    def __init__(self, driver, slot, profile):
        self._driver, self.slot, self.profile = driver, slot, profile

    def run(self, inputs, outputs, room=None):
        """`outputs` has each one's type, and `room` the bytes of the caller's buffer for any.

        An input is an array, or a pair of bytes and a shape.
        """
        driver, fields = self._driver, [_RUN, self.slot, len(inputs), len(outputs)]
        for name, x in inputs.items() if isinstance(inputs, dict) else inputs:
            data, shape = x if isinstance(x, tuple) else (x.tobytes(), x.shape)
            fields += name, data, len(shape), *shape
        for name in outputs:
            fields += name, bytes(room[name]) if name in (room or ()) else None
        failure, results = driver.call(*fields), {}
        for dtype in () if failure else outputs.values():
            name, data = driver.read().decode(), driver.read()
            results[name] = np.ndarray(np.frombuffer(driver.read(), np.int64), dtype, data)
        self.profile = driver.read().decode()
        if failure:
            raise failure
        return results

    def like(self, inputs, expected):
        """The outputs that `expected` has."""
        return self.run(inputs, {name: x.dtype for name, x in expected.items()})

    def close(self):
        assert self._driver.call(_CLOSE, self.slot) is None
        self._driver.read()
