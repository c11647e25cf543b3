"""Runs in an application's own command buffers, on its buffers, with its validation layer on."""

import ctypes
import subprocess
from ctypes import byref, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p

import numpy as np
import pytest

from anygpu.backends.vulkan import instance
from anygpu.export import project
from tests.export import small
from tests.export.driving import Failure, Status, export
from tests.export.small import WEIGHTS, numbers
from tests.graphics.application import Application
from tests.models.matching import assert_near

# Counts what the runtime allocates.
COUNTER = """
#include <stddef.h>
long allocations;
void *__real_calloc(size_t, size_t);
void *__wrap_calloc(size_t a, size_t b) { return allocations++, __real_calloc(a, b); }
"""


def structure(**fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": [*fields.items()]})


HANDLES = dict.fromkeys(("instance", "physical_device", "device", "queue"), c_void_p)
Vulkan = structure(**HANDLES, queue_family=c_uint32, features=c_char_p)
Options = structure(
    device=c_char_p, weights=c_char_p, _=c_void_p * 5, vulkan=c_void_p, rest=c_void_p * 2
)
Resource = structure(
    **{"name": c_char_p, "buffer": c_void_p, "texture": c_void_p, "offset": c_uint64},
    **{"bytes": c_size_t, "state": c_uint32, "rank": c_int32, "shape": c_int64 * 8},
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("recording")
    models = [small.saved(path, x) for x in ("layer", "lookup", "total", "branch")]
    export(
        path,
        *models,
        "--size=n=1..64",
        "--carry=after=before",
        "--profile=addresses",
        "--profile=floor",
    )
    export(path, small.saved(path, "large"), "--size=n=6", "--precision=fp16", "--profile=float16")
    (path / "counter.c").write_text(COUNTER)
    command = [
        "gcc",
        "-shared",
        "-fPIC",
        "-Wl,--wrap=calloc",
        *path.glob("*.c"),
        "-o",
        path / "all.so",
    ]
    subprocess.run(command, check=True)
    assert len(project.models_in(path)) == 5
    loaded = ctypes.CDLL(path / "all.so")
    loaded.folder, loaded.anygpu_last_error.restype = path, c_char_p
    return loaded


class Frames:
    def __init__(self, library, application, name):
        self._library, self.application, self._session = library, application, c_void_p()
        given = application.handles
        vulkan = Vulkan(
            *(given[x] for x in [*HANDLES, "queue_family"]), " ".join(given["features"]).encode()
        )
        options = Options(
            weights=bytes(library.folder / f"{name}.weights"), vulkan=ctypes.addressof(vulkan)
        )
        model = c_void_p.in_dll(library, f"{name}_model")
        self._check(library.anygpu_open(byref(model), byref(options), byref(self._session)))

    def _check(self, status):
        if status:
            raise Failure(Status(status), self._library.anygpu_last_error().decode())

    def tensor(self, name, array, offset=16):
        """A resource, and its elements in mapped memory."""
        buffer = self.application.buffer(offset + array.nbytes)
        (view := np.ndarray(array.shape, array.dtype, buffer.data, offset))[...] = array
        sizes = array.nbytes, 0, array.ndim, array.shape
        return Resource(name.encode(), buffer.handle, None, offset, *sizes), view

    def _call(self, function, *first, inputs, outputs):
        arrays = [(Resource * len(x))(*x) for x in (inputs, outputs)]
        self._check(
            function(self._session, *first, *(y for x in arrays for y in (x, c_size_t(len(x)))))
        )
        return arrays[1]

    def prepare(self, inputs, outputs):
        return self._call(self._library.anygpu_prepare, inputs=inputs, outputs=outputs)

    def record(self, frame, inputs, outputs):
        commands, count = (
            self.application.begin(),
            ctypes.c_long.in_dll(self._library, "allocations"),
        )
        before = count.value
        self._call(
            self._library.anygpu_record, c_void_p(commands), frame, inputs=inputs, outputs=outputs
        )
        assert count.value == before
        self.application.submit(commands)

    def finish(self, frame=0):
        self.application.wait()
        self._check(self._library.anygpu_check(self._session, frame))

    def close(self):
        self.application.wait()
        self._check(self._library.anygpu_close(self._session))
        self.application.close()


@pytest.fixture
def opened(library):
    made = []

    def start(name, choose=lambda wanted: wanted):
        made.append(Frames(library, Application(choose), name))
        return made[-1]

    yield start
    for frames in made:
        frames.close()
    assert not instance.validation_messages


@pytest.mark.parametrize("choose", [lambda wanted: wanted, lambda _: []], ids=["all", "no feature"])
def test_frames_in_flight_have_their_own_sizes_and_buffers(opened, choose):
    frames, xs = opened("layer", choose), [numbers(rows, 24) for rows in (9, 2, 33)]
    inputs = [frames.tensor("x", x)[0] for x in xs]
    for x, resource in zip(xs, inputs, strict=True):
        (y,) = frames.prepare([resource], [Resource(b"y")])
        assert (y.shape[: y.rank], y.bytes) == ([len(x), 40], len(x) * 160)
    outputs = [frames.tensor("y", numbers(len(x), 40), 272) for x in xs]
    for frame in range(3):
        frames.record(frame, [inputs[frame]], [outputs[frame][0]])
    frames.finish()
    for x, (_, y) in zip(xs, outputs, strict=True):
        np.testing.assert_allclose(y, np.maximum(x @ WEIGHTS, 0), atol=1e-4)


def test_what_cannot_be_recorded_is_a_status(opened):
    frames = opened("layer")
    (x, _), (y, _) = frames.tensor("x", numbers(9, 24)), frames.tensor("y", numbers(9, 40))
    with pytest.raises(Failure, match="NOT_PREPARED: anygpu_prepare must come first"):
        frames.record(0, [x], [y])
    frames.prepare([x], [y])
    for message, frame, given, wanted in [
        ("BAD_ARGUMENT: frame 3", 3, x, y),
        ("NOT_PREPARED: .* kernels", 0, frames.tensor("x", numbers(1, 24))[0], y),
        ("SMALL_BUFFER: .*'y'", 0, x, frames.tensor("y", numbers(8, 40))[0]),
        ("multiple of 16", 0, frames.tensor("x", numbers(9, 24), 4)[0], y),
        ("neither a buffer nor a texture", 0, x, Resource(b"y")),
        ("cannot be a texture", 0, Resource(b"x", None, 1, 0, 0, 0, 2, (9, 24)), y),
    ]:
        with pytest.raises(Failure, match=message):
            frames.record(frame, [given], [wanted])
    frames = opened("branch")
    with pytest.raises(Failure, match=r"NOT_RECORDABLE: .* the host has to read"):
        frames.prepare([frames.tensor("x", numbers(3))[0]], [Resource(b"y")])


def test_a_bad_index_is_found_once_the_frame_has_ended(opened):
    frames = opened("lookup")
    (i, indices), (y, rows) = frames.tensor("i", np.array([99])), frames.tensor("y", numbers(1, 40))
    frames.prepare([i], [y])
    frames.record(1, [i], [y])
    with pytest.raises(Failure, match="BAD_VALUE"):
        frames.finish(1)
    indices[0] = 5
    frames.record(1, [i], [y])
    frames.finish(1)
    np.testing.assert_array_equal(rows, WEIGHTS[[5]])


def test_state_stays_on_the_device(opened):
    frames, ones = opened("total"), np.ones(5, np.float32)
    (x, _), (first, _), (y, twice) = (frames.tensor(k, ones) for k in ("x", "before", "twice"))
    frames.prepare([x, first], [y])
    with pytest.raises(Failure, match="needs its first value"):
        frames.record(0, [x], [y])
    for frame, inputs in enumerate([[x, first], [x], [x]]):
        frames.record(frame, inputs, [y])
    frames.finish()
    np.testing.assert_array_equal(twice, 8 * ones)


def test_after_an_overflow_it_is_prepared_in_float32(opened):
    frames, large = opened("large"), numbers(6, 24) * np.float32(1e5)
    (x, _), (y, result) = frames.tensor("x", large), frames.tensor("y", large)
    frames.prepare([x], [y])
    frames.record(0, [x], [y])
    with pytest.raises(Failure, match=r"OVERFLOW: .* After anygpu_prepare"):
        frames.finish()
    frames.prepare([x], [y])
    frames.record(0, [x], [y])
    frames.finish()
    assert_near(result, large @ WEIGHTS @ WEIGHTS.T, "y")
