"""Models on precompiled shaders, with the compiler out of reach."""

import dataclasses
import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import anygpu
from anygpu.backends import precompiled, profiles, slang
from anygpu.backends.base import Feature
from anygpu.backends.profiles import PROFILES
from anygpu.ort.tally import TALLY
from anygpu.precompile import planner, uses
from anygpu.precompile.search import Task, compiled, search
from anygpu.runtime.device import opening
from anygpu.runtime.device.trust import Trust
from tests.cli.conftest import cli  # noqa: F401
from tests.images.models import PHOTO, UPSCALER, assert_within, parse
from tests.models.architectures import ARCHITECTURES
from tests.ort.sessions import session as provider_session

PRODUCT = parse(
    "(float[n, 40] x, float[40, 24] w) => (float[n, 24] y)", "p = MatMul(x, w)  y = Softmax(p)"
)
STAGES = parse(
    "(float[n] x) => (float[1, m] y)",
    "i = NonZero(x)  f = Cast<to = 1>(i)  y = Softmax(f)",
)
WITHOUT_SLANGPY = """
import sys, warnings
sys.modules["slangpy"] = None
import numpy as np, anygpu
warnings.simplefilter("error", anygpu.FallbackWarning)
session = anygpu.Session(sys.argv[1], "vulkan")
y = session.run({"x": np.ones((700, 40), "f4"), "w": np.ones((40, 24), "f4")})["y"]
print(session.report().device, np.allclose(y, 1 / 24))
"""


def precompile(*arguments):
    command = [sys.executable, "-m", "anygpu", "precompile", *map(str, arguments)]
    subprocess.run(command, check=True)


@pytest.fixture(scope="module")
def product(tmp_path_factory):
    onnx.save(PRODUCT, path := tmp_path_factory.mktemp("model") / "product.onnx")
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory, product):
    """Written in two goes, of which the second must keep what the first wrote."""
    path = tmp_path_factory.mktemp("shaders") / "größe 尺寸"
    precompile(product, "-o", path, "--profile", "float16", "--profile", "floor")
    precompile(UPSCALER, "-o", path, "--profile", "float16", "--precision", "fp16", "--fit", "tile")
    return path


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    """And a machine that has never run anygpu."""
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(slang, "library_path", lambda: None)
    monkeypatch.setattr(slang, "_compiler", slang._compiler.__wrapped__)
    monkeypatch.setattr(opening, "_verdicts", {})


def check_product(session, *rows):
    random = np.random.default_rng(0)
    for count in rows:
        x, w = (random.standard_normal(shape, np.float32) / 3 for shape in ((count, 40), (40, 24)))
        expected = np.exp(x @ w) / np.exp(x @ w).sum(1, keepdims=True)
        np.testing.assert_allclose(session.run({"x": x, "w": w})["y"], expected, atol=2e-3)


@pytest.mark.parametrize("without", [(), ("int64",)], ids=["float16", "floor"])
@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_any_size_runs(folder, product, no_compiler, without, precision):
    device = anygpu.Device("vulkan", without=without, shaders=folder)
    assert ("float16" in device.info.features) == (not without)
    check_product(anygpu.Session(product, device, precision, False), 1, 3, 6, 250, 1031, 9000)


def test_pictures_run_in_tiles(folder, no_compiler):
    tiles = anygpu.ImageFormat(fit="tile", size=(96, 64), overlap=8)
    session = anygpu.Session(UPSCALER, "vulkan", "fp16", False, images=tiles, shaders=folder)
    for picture in (PHOTO, PHOTO.convert("RGBA").crop((-3, 0, 20, 9)), PHOTO.resize((1, 5))):
        ours, expected = (
            each.run({"image": picture}, outputs={"upscaled": "image"})["upscaled"]
            for each in (session, anygpu.Session(UPSCALER, "cpu"))
        )
        assert_within(1, ours, expected)


def test_the_variable_serves_a_process_without_slangpy(folder, product, monkeypatch, tmp_path):
    monkeypatch.setenv("ANYGPU_SHADERS", str(folder))
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_SLANGPY, product], text=True)
    assert output.startswith("vulkan:") and output.split()[1] == "True"


@pytest.fixture
def matrices(monkeypatch, tmp_path, product):
    """A folder with a profile for this machine's own matrices, if it has any, before `float16`."""
    own = anygpu.Device("vulkan").capabilities
    monkeypatch.setattr(opening, "PROFILES", {"own": own, **PROFILES})
    monkeypatch.setitem(PROFILES, "own", own)
    for name in ("own", "float16"):
        found = compiled(Task(str(product), name, {"precision": "fp16"}))
        precompiled.add(tmp_path, found.shaders, found.kernels, {name: found.metacommands})
    return Feature.COOPERATIVE_MATRIX in own.features


def test_metacommands_run_too(matrices, no_compiler, product, tmp_path):
    session = anygpu.Session(product, "vulkan", "fp16", False, shaders=tmp_path)
    check_product(session, 5, 777)
    assert any(x.metacommand for x in session.report().dispatches) == matrices


def test_a_device_that_fails_a_metacommand_takes_the_next_profile(
    matrices, no_compiler, product, tmp_path, monkeypatch, recwarn
):
    monkeypatch.setattr(Trust, "fault", lambda *_: "wrong results")
    session = anygpu.Session(product, "vulkan", "fp16", False, shaders=tmp_path)
    check_product(session, 777)
    assert "cooperative-matrix" not in session.device.info.features
    assert any("wrong results" in str(x.message) for x in recwarn) == matrices


@pytest.mark.parametrize("fit", ["crop", "letterbox"])
def test_pictures_of_any_size_reach_a_fixed_input(tmp_path, request, fit):
    body = "y = GlobalAveragePool(x)"
    onnx.save(parse("(float[1, 3, 32, 32] x) => (float[1, 3, 1, 1] y)", body), tmp_path / "m.onnx")
    options = {"images": anygpu.ImageFormat(fit=fit, mean=0.4, std=(0.2, 0.3, 0.4))}
    found = compiled(Task(str(tmp_path / "m.onnx"), "addresses", options))
    precompiled.add(tmp_path, found.shaders, found.kernels, {"addresses": []})
    request.getfixturevalue("no_compiler")
    ours, theirs = (
        anygpu.Session(tmp_path / "m.onnx", where, fallback=False, shaders=tmp_path, **options)
        for where in ("vulkan", "cpu")
    )
    for size in [(32, 32), (32, 90), (5, 3), (1, 1), (1900, 1100), (32, 1)]:
        given = {"x": PHOTO.resize(size)}
        assert_within(0.02, ours.run(given)["y"], theirs.run(given)["y"])


def test_sizes_that_are_named_are_planned_or_refused(tmp_path):
    model = parse("(float[a, b] x, float[c] w) => (float[a, b] y)", "y = Add(x, w)")
    onnx.save(model, path := tmp_path / "sum.onnx")
    assert search(Task(str(path), "floor", {}, {"b": (77,), "c": (77,)}))[0].sources
    with pytest.raises(anygpu.InputError, match=r"sum\.onnx.*--size can give"):
        search(Task(str(path), "floor", {}, {"b": (77,), "c": (78,)}))


def test_later_stages_are_found(tmp_path, request):
    onnx.save(STAGES, model := tmp_path / "stages.onnx")
    found = compiled(Task(str(model), "float16", {}))
    precompiled.add(tmp_path, found.shaders, found.kernels, {"float16": []})
    request.getfixturevalue("no_compiler")
    session = anygpu.Session(model, "vulkan", fallback=False, shaders=tmp_path)
    for count in (2, 40, 3000):
        y = session.run({"x": np.arange(count + 1, dtype=np.float32)})["y"]
        assert y.shape == (1, count) and abs(y.sum() - 1) < 1e-3


def test_another_model_runs_on_the_cpu_and_says_how_to_get_the_gpu(folder, no_compiler):
    model, x = parse("(float[n] x) => (float[n] y)", "y = Cosh(x)"), np.zeros(3, np.float32)
    for shaders in (folder, None):
        with pytest.warns(anygpu.FallbackWarning, match="install .* slangpy.*anygpu precompile"):
            session = anygpu.Session(model, "vulkan", shaders=shaders)
            assert session.run({"x": x})["y"].tolist() == [1, 1, 1]
        assert session.report().device == "cpu"
        with pytest.raises(anygpu.UnsupportedError, match="no shader compiler"):
            anygpu.Session(model, "vulkan", fallback=False, shaders=shaders).run({"x": x})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: json.dumps(manifest | {"anygpu": "0.0.9"}), "for anygpu 0.0.9, and this"),
        (lambda manifest: json.dumps(manifest | {"format": 2}), "they are for anygpu"),
        (lambda manifest: json.dumps(manifest | {"shaders": 7}), "is damaged"),
        (lambda manifest: json.dumps(manifest)[:50], "is damaged"),
        (None, "cannot be read"),
    ],
)
def test_a_stale_folder_is_ignored_with_a_warning(folder, product, tmp_path, change, message):
    manifest = shutil.copytree(folder, tmp_path / "copy") / precompiled.MANIFEST
    if change is None:
        manifest.unlink()
    else:
        manifest.write_text(change(json.loads(manifest.read_text())))
    with pytest.warns(anygpu.FallbackWarning, match=f"ignoring the shaders.*{message}") as warned:
        session = anygpu.Session(product, "vulkan", fallback=False, shaders=manifest.parent)
    assert len(warned) == 1
    assert session.device.info.features == anygpu.Device("vulkan").info.features
    check_product(session, 6)


def test_damaged_shaders_never_reach_the_driver(folder, product, no_compiler, tmp_path):
    for path in shutil.copytree(folder, tmp_path / "copy").glob("*.spv"):
        path.write_bytes(path.read_bytes()[:-8])
    with pytest.warns(anygpu.FallbackWarning) as warned:
        session = anygpu.Session(product, "vulkan", shaders=tmp_path / "copy")
    assert "it is damaged" in str(warned[0].message)
    check_product(session, 6)
    assert session.report().device == "cpu"


def test_writing_over_a_stale_folder_removes_only_its_shaders(tmp_path):
    precompiled.add(tmp_path, {"old": b"1"}, (), {"floor": []})
    (tmp_path / "theirs.spv").touch()
    manifest = tmp_path / precompiled.MANIFEST
    manifest.write_text(manifest.read_text().replace(precompiled.version(), "0.0.9"))
    precompiled.add(tmp_path, {"new": b"2"}, (), {})
    assert {path.stem for path in tmp_path.glob("*.spv")} == {"new", "theirs"}


def test_bad_arguments_are_named(cli, product):  # noqa: F811
    for arguments, message in [
        (["missing.onnx", "-o", "out"], "missing.onnx"),
        ([product, "-o", "out", "--profile", "fast"], "--profile takes one of"),
        ([product, "-o", "out", "--size", "m=3"], "no size or input 'm'"),
        ([product, "-o", product], "cannot write to"),
    ]:
        result = cli("precompile", *arguments)
        assert result.status == 1 and message in result.err


def test_each_device_uses_what_was_planned_for():
    """Real devices have more than their profile, or lack its integer instructions."""
    for name, profile in PROFILES.items():
        for planned in profiles.variants(profile):
            device = dataclasses.replace(planned, threads=2048, shared_memory=1 << 16, buffers=99)
            first = next(k for k, each in PROFILES.items() if profiles.covers(device, each))
            assert (first, profiles.within(device, profile)) == (name, planned)


def random_shapes(inputs, random):
    multiple = int(random.choice([1, 1, 1, 8, 32]))

    def size():
        return multiple * int(np.exp(random.uniform(0, np.log(20_000 / multiple))))

    return uses.shapes_at(inputs, int(random.choice([1, 1, 1, 2, 3, 4, 7, 32, 300])), size)


def test_a_declared_range_is_covered_exactly(tmp_path, request):
    """The model takes another branch at one length alone, which no sample would meet."""
    model = parse(
        "(float[n] x) => (float[n] y) <int64[1] odd = {777}>",
        """s = Shape(x)  c = Equal(s, odd)
        y = If(c) <then_branch = a () => (float[n] p) { p = Cos(x) },
                   else_branch = b () => (float[n] q) { q = Softmax(x) }>""",
    )
    onnx.save(model, path := tmp_path / "branch.onnx")
    precompile(path, "-o", tmp_path, "--profile", "floor", "--size", "n=1..5000")
    request.getfixturevalue("no_compiler")
    session = anygpu.Session(path, "vulkan", fallback=False, shaders=tmp_path)
    for length, expected in ((777, 1), (1, 1), (4, 1 / 4), (778, 1 / 778), (5000, 1 / 5000)):
        y = session.run({"x": np.zeros(length, np.float32)})["y"]
        np.testing.assert_allclose(y, expected, rtol=1e-5)


@pytest.mark.parametrize("profile", ["matrices-16x8x16", "int64"])
@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(each, id=each.name, marks=[pytest.mark.slow] * (number > 0))
        for number, each in enumerate(ARCHITECTURES)
    ],
)
def test_sizes_that_were_not_tried_need_no_new_shader(architecture, profile, monkeypatch):
    task = Task(str(architecture.path()), profile, {"precision": "fp16"}, pictures=False)
    device, _ = search(task)
    found, random = {*device.sources}, np.random.default_rng(1)

    def plan_as_a_device_would(program, bindings):
        lowering = program._compilation.lowering(bindings)
        cores = int(random.integers(2, 200))
        capabilities = dataclasses.replace(lowering.capabilities, cores=cores)
        lowering = dataclasses.replace(lowering, capabilities=capabilities)
        assert {x.shader.source for level in lowering.levels() for x, _, _ in level} <= found
        plans.append(bindings)

    plans = []
    monkeypatch.setattr(planner._OfflineProgram, "_plan", plan_as_a_device_would)
    session = anygpu.Session(task.model, device, "fp16")
    for _ in range(400):
        shapes = random_shapes(session.inputs, random)
        if len(plans) < 12 and uses.elements(session.inputs, shapes) < 2**24:
            session = anygpu.Session(task.model, device, "fp16")  # as in a new process
            try:
                session.run(uses.Use().inputs(session.inputs, shapes, False, random))
            except anygpu.InputError:  # such as more tokens than it has positions
                continue
    assert len(plans) >= 12


def test_the_provider_takes_the_folder_as_an_option(folder, no_compiler):
    ours, before = (
        provider_session(PRODUCT.SerializeToString(), shaders=str(folder)),
        TALLY.dispatches,
    )
    [y] = ours.run(None, {"x": np.ones((700, 40), "f4"), "w": np.ones((40, 24), "f4")})
    np.testing.assert_allclose(y, 1 / 24, rtol=1e-5)
    assert TALLY.dispatches > before
