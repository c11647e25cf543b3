"""The exported project builds as users build it, and the examples run."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import anygpu
from anygpu.export import build, project
from tests.docs import blocks_of
from tests.export import small
from tests.export.driving import HERE, VALIDATED, WARNINGS, export

ROOT = HERE.parents[1]
EXAMPLES, FIXED = ROOT / "examples", Path(project.__file__).with_name("c")
HEADERS, DOTNET = ROOT / ".cache/headers/include", ROOT / ".cache/dotnet/lib/dotnet"
CLASSIFIER = """(float[n, 3, 8, 8] pixel_values) => (float[n, 40] logits) {
    flat = Flatten(pixel_values)
    logits = MatMul(flat, w) }"""


def run(*command, **variables):
    """What it prints. It must succeed, and complain of nothing."""
    if os.environ.get("ANYGPU_VALIDATE", "0") != "0":
        variables |= VALIDATED
    environment = os.environ | {"ANYGPU_DEVICE": "vulkan"} | variables
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, cwd=variables.get("PWD")
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "Validation" not in done.stdout
    return done.stdout


def upscaler(folder, format, *options):
    pictures = f"--picture=image={format}", f"--picture=upscaled={format}"
    return export(folder, EXAMPLES / "upscaler.onnx", *pictures, *options)


def small_photo(folder):
    Image.open(EXAMPLES / "chelsea.png").convert("RGB").resize((45, 30)).save(folder / "small.ppm")
    return folder / "small.ppm"


def assert_is_upscaled(folder):
    session = anygpu.Session(EXAMPLES / "upscaler.onnx", "cpu")
    right = session.run({"image": folder / "small.ppm"}, outputs={"upscaled": "pixels"})["upscaled"]
    difference = np.asarray(Image.open(folder / "large.ppm"), int) - right
    assert abs(difference).max() <= 1


def test_cmake_builds_the_classifier_and_the_vulkan_frame(tmp_path):
    upscaler(exported := tmp_path / "the export", "rgba8", "--profile=addresses")
    model = small.saved(tmp_path, "resnet50", CLASSIFIER, small.numbers(192, 40))
    export(
        exported,
        model,
        "--picture=pixel_values=rgba8",
        "--fit=crop",
        "--range=0..1",
        "--profile=floor",
    )
    anygpu.devices("vulkan")
    loader = next(x for x in Path("/proc/self/maps").read_text().split() if "/libvulkan.so" in x)
    settings = {"EXPORT": exported, "Vulkan_INCLUDE_DIR": HEADERS, "Vulkan_LIBRARY": loader}
    settings["CMAKE_C_FLAGS"] = " ".join(WARNINGS)
    settings["CMAKE_CXX_FLAGS"] = "-Wall -Wextra -Wno-missing-field-initializers -Werror"
    run(
        "cmake",
        "-S",
        EXAMPLES / "export",
        "-B",
        tmp_path,
        *(f"-D{k}={x}" for k, x in settings.items()),
    )
    run("cmake", "--build", tmp_path, "--target", "all", "upscaler_shared")

    photo, images = small_photo(tmp_path), anygpu.ImageFormat(fit="crop", range=(0, 1))
    logits = anygpu.Session(model, "vulkan", images=images).run({"pixel_values": photo})["logits"]
    printed = run(tmp_path / "classify", exported / "resnet50.weights", photo, PWD=f"{tmp_path}")
    assert printed.split()[-5:] == [*map(str, np.argsort(-logits[0])[:5])]
    run(tmp_path / "frame_vulkan", exported / "upscaler.weights", photo, tmp_path / "large.ppm")
    assert_is_upscaled(tmp_path)


@pytest.mark.parametrize(
    "cc", [["gcc"], [sys.executable, "-m", "ziglang", "cc"]], ids=["gcc", "zig"]
)
def test_the_guides_program_needs_no_option_and_no_library(tmp_path, cc):
    exported = export(tmp_path / "upscaler", EXAMPLES / "upscaler.onnx", "--profile=floor")
    (tmp_path / "app.c").write_text(blocks_of(ROOT / "docs/export.md", "c")[0])
    run(*cc, "app.c", *exported.glob("*.c"), "-I", exported, "-o", "app", PWD=f"{tmp_path}")
    assert run(tmp_path / "app", PWD=f"{tmp_path}").startswith("72 rows, on ")


def test_the_library_is_small_and_serves_the_sharp_example(tmp_path):
    own = "linux-arm64" if os.uname().machine == "aarch64" else "linux-x64"
    exported = upscaler(tmp_path / "export", "rgb8", "--precision=fp16", f"--build={own}")
    files = exported / own / "libupscaler.so", exported / "upscaler.weights"
    assert sum(x.stat().st_size for x in files) < 3_000_000

    assert DOTNET.exists(), "scripts/test.py installs .NET"
    (tmp_path / "nuget.config").write_text(
        "<configuration><packageSources><clear/></packageSources></configuration>"
    )
    quiet = (
        "NOLOGO",
        "CLI_TELEMETRY_OPTOUT",
        "CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE",
        "SYSTEM_GLOBALIZATION_INVARIANT",
    )
    variables = {f"DOTNET_{name}": "1" for name in quiet}
    variables |= {
        "DOTNET_ROOT": f"{DOTNET}",
        "DOTNET_CLI_HOME": f"{tmp_path}",
        "DOTNET_GENERATE_ASPNET_CERTIFICATE": "0",
    }
    options = [
        f"-p:Export={exported}",
        f"-p:Library={own}",
        "--disable-build-servers",
        "-o",
        tmp_path / "out",
    ]
    options += [
        "--artifacts-path",
        tmp_path / "artifacts",
        f"-p:RestoreConfigFile={tmp_path}/nuget.config",
    ]
    run(DOTNET / "dotnet", "build", EXAMPLES / "export/upscale", *options, **variables)
    paths = files[1], small_photo(tmp_path), tmp_path / "large.ppm"
    run(
        DOTNET / "dotnet",
        tmp_path / "out/Upscale.dll",
        *paths,
        ANYGPU_WITHOUT="float16",
        **variables,
    )
    assert_is_upscaled(tmp_path)


@pytest.fixture(scope="module")
def with_every_part(tmp_path_factory):
    path = tmp_path_factory.mktemp("parts")
    return export(path, *(small.saved(path, x) for x in ("growing", "scaled")), "--profile=floor")


@pytest.mark.parametrize("target", build.TARGETS)
def test_zig_has_no_warning(with_every_part, tmp_path, target):
    command = [sys.executable, "-m", "ziglang", "cc", "-target", build.TARGETS[target], "-std=c11"]
    for source in with_every_part.glob("*.c"):
        run(*command, "-c", *WARNINGS, source, "-o", tmp_path / "object.o")


@pytest.mark.slow
@pytest.mark.parametrize("target", build.TARGETS)
def test_the_runtime_is_small_on_every_target(with_every_part, target):
    assert build.library(with_every_part, "growing", target).stat().st_size < 200_000 + 100_000


def test_the_c_is_formatted_and_linted(with_every_part):
    folders = FIXED, EXAMPLES / "export", HERE, ROOT / "benchmarks"
    sources = [
        x
        for folder in folders
        for x in folder.iterdir()
        if x.suffix in (".c", ".h", ".cpp", ".hpp")
    ]
    run("clang-format-15", "--dry-run", "--Werror", *sources)
    runtime = (with_every_part / name for name in project.runtime_sources())
    command = [
        "clang-tidy-15",
        "--quiet",
        f"--config-file={ROOT}/.clang-tidy",
        *runtime,
        "--",
        "-std=c11",
    ]
    found = subprocess.run(command, capture_output=True, text=True)
    assert (found.returncode, found.stdout) == (0, "")
