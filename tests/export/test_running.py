"""Runs from host arrays, under the sanitizers: results, sizes, state, and every kind of failure."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import anygpu
from anygpu.backends.base import Feature
from anygpu.export import project
from anygpu.export.profiles import Profile
from anygpu.export.program import Model, Settings
from anygpu.onnx.loading import LoadedModel
from tests.export import small
from tests.export.driving import HERE, Driver, Failure, Status, built, export
from tests.export.small import WEIGHTS, numbers
from tests.models.matching import assert_near, on_cpu

Y, BOTH = {"y": np.float32}, {"y": np.float32, "best": np.int64}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("export")
    export(path, small.saved(path, "layer"), "--size=n=1..300")
    export(
        path, small.saved(path, "large"), "--size=n=1..8", "--precision=fp16", "--profile=float16"
    )
    others = [small.saved(path, name) for name in ("lookup", "total", *small.CONTROL_FLOW)]
    return built(export(path, *others, "--carry=after=before", "--profile=addresses"))


@pytest.fixture
def driver(folder):
    with Driver(folder) as started:
        yield started


def refused(status, message, call, *arguments, **options):
    with pytest.raises(Failure, match=message) as caught:
        call(*arguments, **options)
    assert caught.value.status is status


def assert_layer_is_right(session, rows=3):
    x = numbers(rows, 24)
    results = session.run({"x": x}, BOTH)
    np.testing.assert_allclose(results["y"], np.maximum(x @ WEIGHTS, 0), atol=1e-4)
    np.testing.assert_array_equal(results["best"], (x @ WEIGHTS).argmax(1))


def test_each_size_of_a_range_runs_and_no_other(driver):
    session = driver.open("layer")
    for rows in range(1, 301):
        assert_layer_is_right(session, rows)
    for rows in (0, 301):
        message = f"axis 0 of input 'x' is {rows}, which is outside the exported range 1..300"
        refused(Status.BAD_SIZE, message, session.run, {"x": numbers(rows, 24)}, Y)


@pytest.mark.parametrize(
    ("without", "profile"),
    [
        ("subgroups", "float16"),
        ("float16", "addresses"),
        ("device-addresses, mapped-device-memory", "int64"),
        ("int64", "floor"),
    ],
)
def test_it_takes_the_best_profile_that_is_left(driver, without, profile):
    session = driver.open("layer", without=without)
    assert session.profile == profile
    assert_layer_is_right(session, 70)


@pytest.mark.parametrize("name", small.CONTROL_FLOW)
def test_branches_loops_and_sizes_that_depend_on_data(folder, driver, name):
    session, reference = driver.open(name), on_cpu(folder / f"{name}.onnx")
    for feed in small.CONTROL_FLOW[name]:
        expected = reference(feed)
        for output, actual in session.like(feed, expected).items():
            np.testing.assert_allclose(actual, expected[output], atol=1e-5, strict=True)


def test_a_profile_with_subgroups_and_matrices(tmp_path):
    """A software driver has other sizes of those than any GPU, so it gets a profile of its own."""
    device = anygpu.Device("vulkan").capabilities
    own = replace(device, features=device.features - {Feature.BFLOAT16_MATRIX, Feature.FLOAT64})
    model = Model(LoadedModel(small.saved(tmp_path, "layer"), None, None), Settings("fp16"))
    program = model.program({"n": (range(40, 71),)})
    project.add(tmp_path, "layer", program, [Profile("own", own, 1)])
    has_tests = "cooperative_product" in (tmp_path / "layer.c").read_text()
    assert has_tests == bool(device.matrix_shapes)
    with Driver(built(tmp_path)) as driver:
        y = driver.open().run({"x": (x := numbers(70, 24))}, Y)["y"]
    assert_near(y, np.maximum(x @ WEIGHTS, 0), "y", "fp16")


def test_bad_arguments_are_named_and_the_session_goes_on(driver):
    session, x = driver.open("layer"), numbers(2, 24)
    for status, message, inputs, outputs in [
        (Status.BAD_ARGUMENT, "has no input 'z'", {"z": x}, Y),
        (Status.BAD_ARGUMENT, "has no output '%s'", {"x": x}, {"%s": np.float32}),
        (Status.BAD_ARGUMENT, "input 'x' is missing", {}, Y),
        (Status.BAD_ARGUMENT, "'x' is given twice", [("x", x), ("x", x)], Y),
        (Status.BAD_ARGUMENT, "has only 1 inputs", [(None, x), (None, x)], Y),
        (Status.BAD_SIZE, "must have 2 axes, but has 1", {"x": x[0]}, Y),
        (Status.BAD_SIZE, "must be 24, but is 23", {"x": x[:, :23]}, Y),
        (Status.BAD_SIZE, "is -2", {"x": (x.tobytes(), (-2, 24))}, Y),
        (Status.SMALL_BUFFER, "96 bytes, and its shape needs 192", {"x": (bytes(96), (2, 24))}, Y),
        (Status.SMALL_BUFFER, "has 0 bytes", {"x": (None, (2, 24))}, Y),
    ]:
        refused(status, message, session.run, inputs, outputs)
        assert_layer_is_right(session)


def test_an_output_goes_to_the_callers_buffer_if_it_fits(driver):
    session, feed = driver.open("layer"), [(None, numbers(2, 24))]
    own = session.run(feed, {None: np.float32})["y"]
    np.testing.assert_array_equal(session.run(feed, Y, {"y": own.nbytes})["y"], own)
    refused(Status.SMALL_BUFFER, "needs 320", session.run, feed, Y, {"y": own.nbytes - 1})


def test_a_bad_index_is_a_status(driver):
    session = driver.open("lookup")
    refused(Status.BAD_VALUE, "index", session.run, {"i": np.array([3, 24])}, Y)
    np.testing.assert_array_equal(session.run({"i": np.array([-1, 2])}, Y)["y"], WEIGHTS[[-1, 2]])


def test_state_is_carried_and_a_failed_run_leaves_it(driver):
    session, x, twice = driver.open("total"), numbers(5), {"twice": np.float32}
    refused(Status.BAD_ARGUMENT, "needs its first value", session.run, {"x": x}, twice)
    session.run({"x": x, "before": x}, twice)
    refused(Status.SMALL_BUFFER, "twice", session.run, {"x": x}, twice, {"twice": 4})
    refused(Status.BAD_SIZE, "does not take", session.run, {"x": numbers(4)}, twice)
    np.testing.assert_allclose(session.run({"x": x}, twice)["twice"], 6 * x, rtol=1e-6)
    np.testing.assert_allclose(session.run({"x": x, "before": -x}, twice)["twice"], 0)


@pytest.mark.parametrize(("scale", "stays_wide"), [(1, False), (1e5, True), (1e-8, False)])
def test_fp16_gives_way_where_float16_cannot_hold_the_values(driver, scale, stays_wide):
    session, x = driver.open("large"), numbers(6, 24) * np.float32(scale)
    assert_near(session.run({"x": x}, Y)["y"], x @ WEIGHTS @ WEIGHTS.T, "y", "fp16")
    assert session.profile == ("addresses" if stays_wide else "float16")


def test_models_share_a_device_and_close_in_any_order(driver):
    first = driver.open("lookup")
    second = driver.open("layer", device="none of these", share=first)
    first.run({"i": np.array([0])}, Y)  # the next run gets the tensor that this has filled in
    first.close()
    assert_layer_is_right(second)


def test_weights_that_are_not_the_models_own_are_refused(folder, driver, tmp_path):
    right, path = (folder / "layer.weights").read_bytes(), tmp_path / "wé ights"
    flipped = right[:-99] + bytes([right[-99] ^ 1]) + right[-98:]
    other = export(tmp_path, small.saved(tmp_path, "layer", weights=-WEIGHTS), "--profile=floor")
    for data, message in [
        (b"", "not weights"),
        ((folder / "layer.onnx").read_bytes(), "not weights"),
        ((other / "layer.weights").read_bytes(), "another model"),
        (right[:-1], "damaged"),
        (right + b"\0", "damaged"),
        (flipped, "damaged"),
    ]:
        path.write_bytes(data)
        refused(Status.BAD_WEIGHTS, message, driver.open, "layer", weights=path)
        refused(Status.BAD_WEIGHTS, message, driver.open, "layer", weights=path, weights_data=data)
    refused(Status.BAD_WEIGHTS, "cannot open", driver.open, "layer", weights=tmp_path / "absent")
    refused(Status.BAD_WEIGHTS, "layer.weights", driver.open, "layer", weights=None)
    assert_layer_is_right(driver.open("layer", weights=None, weights_data=right))


def test_no_gpu_is_a_status_with_its_reason(folder, tmp_path):
    with Driver(folder, ANYGPU_DEVICE="") as driver:
        if all(x.kind == "software" for x in anygpu.devices()):
            refused(Status.NO_GPU, "only a software driver", driver.open, "layer", device="auto")
        refused(Status.NO_GPU, "no such device", driver.open, "layer", device="vulkan:99")
        refused(Status.NO_GPU, "only on Windows", driver.open, "layer", device="d3d12")
        refused(Status.NO_GPU, "no shaders", driver.open, "lookup", without="int64")
        refused(Status.BAD_ARGUMENT, "unknown device", driver.open, "layer", device="vulkan:x")
        refused(Status.BAD_ARGUMENT, "unknown feature 'x'", driver.open, "layer", without="x")
    nowhere = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), f"{tmp_path}/none.json")
    with Driver(folder, **nowhere) as driver:
        refused(Status.NO_GPU, "there is no GPU", driver.open, "layer")


def test_the_cache_is_kept_where_the_caller_says_and_may_be_damaged(driver, tmp_path):
    cache = tmp_path / "cäche"
    assert_layer_is_right(driver.open("layer", cache=cache))
    stored = {path: path.stat().st_mtime_ns for path in cache.iterdir()}
    assert len(stored) > 2
    assert_layer_is_right(driver.open("layer", cache=cache))
    assert stored == {path: path.stat().st_mtime_ns for path in cache.iterdir()}
    for number, path in enumerate(stored):
        path.write_bytes(path.read_bytes()[:-1] + b"\1" * (number % 2 * 9))
    assert_layer_is_right(driver.open("layer", cache=cache))
    assert_layer_is_right(driver.open("layer", cache=next(iter(stored)) / "no folder"))


@pytest.fixture(scope="module")
def failing(folder):
    """Starts a driver in which the n-th call of a function of Vulkan fails."""
    (loader := folder / "loader").mkdir()
    command = ["gcc", "-shared", "-fPIC", "-w", HERE / "faults.c", "-o", loader / "libvulkan.so.1"]
    subprocess.run(command, check=True)
    anygpu.devices("vulkan")
    real = next(x for x in Path("/proc/self/maps").read_text().split() if "/libvulkan.so" in x)

    def start(function, call, result):
        variables = {"FAILING": function, "FAILING_CALL": f"{call}", "FAILING_RESULT": f"{result}"}
        return Driver(folder, LD_LIBRARY_PATH=f"{loader}", REAL_LOADER=real, **variables)

    return start


def failures_at_each_call(failing, cache, function, result):
    """Until the call that fails is one that is not reached."""
    seen, quiet = [], 0
    while quiet < 3:
        with failing(function, len(seen) + 1, result) as driver:
            try:
                session = driver.open("layer", cache=cache, without="subgroups")
                assert_layer_is_right(session)
                seen.append(session.profile)
            except Failure as failure:
                seen.append(failure.status)
                assert_layer_is_right(driver.open("layer", cache=cache))
        quiet = quiet + 1 if seen[-1] == "float16" and set(seen) != {"float16"} else 0
        assert len(seen) < 50
    return set(seen) - {"float16"}


@pytest.mark.parametrize(
    ("function", "result", "outcomes"),
    [
        ("vkQueueSubmit", -4, {Status.DEVICE_LOST}),
        ("vkCreateBuffer", -2, {Status.OUT_OF_MEMORY}),
        ("vkCreateComputePipelines", -13, {"addresses"}),
    ],
    ids=["a lost device", "no memory", "a refused kernel"],
)
def test_any_call_may_fail_and_nothing_leaks(driver, failing, tmp_path, function, result, outcomes):
    for without in ("subgroups", "float16"):  # so that no test of the device is among the calls
        driver.open("layer", cache=tmp_path, without=without)
    assert failures_at_each_call(failing, tmp_path, function, result) == outcomes


def only_the_layer(folder, copy, name, old, new):
    """The export, with a change to one file."""
    for path in (*folder.glob("anygpu*.[ch]"), *folder.glob("layer.*")):
        shutil.copy(path, copy)
    text = (copy / name).read_text()
    assert old in text and project.models_in(copy) == ["layer"]
    (copy / name).write_text(text.replace(old, new, 1))
    return Driver(built(copy))


def test_long_work_is_cut_into_submissions(folder, tmp_path):
    budget = "#define AGPU_FIRST_BUDGET"
    stream = "static const double SUBMISSION = "
    cut = f"#undef AGPU_FIRST_BUDGET\n{budget} 16.0\n{stream}1e-12 * "
    with only_the_layer(folder, tmp_path, "anygpu_stream.c", stream, cut) as driver:
        assert_layer_is_right(driver.open("layer"), 300)


def test_a_device_that_fails_every_profiles_test_is_refused(folder, tmp_path):
    """The test is made to look at other elements than it has the bounds of."""
    expected = next(x for x in (folder / "layer.c").read_text().split(";") if "agpu_expected" in x)
    wrong = expected.replace(", 3, &", ", 1, &", 1)
    with only_the_layer(folder, tmp_path, "layer.c", expected, wrong) as driver:
        refused(Status.DEVICE_FAILED, "fails the test of its basic kernels", driver.open, "layer")
