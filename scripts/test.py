"""Set anygpu up in .venv, install what is missing, and run the tests.

With no arguments it runs the quick suite, which needs only a Vulkan driver. Arguments other than
those below go to pytest, and select from the full suite.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

import conda
import direct3d
import drivers
import newest_torch
import oldest_runtime
import ort_tables
import system
import windows
from environment import CACHE, PYTHON, ROOT, build_once, prepare, require

Runs = dict[str, tuple[list[str], dict[str, str]]]  # pytest's options and variables, by title

HAS_NO_DEVICE = 3
SLANGPY_PROBE = "import anygpu; anygpu.Device('slangpy-vulkan')"
SLANGPY_TESTS = [
    *("tests/kernels", "tests/runtime"),
    *(f"tests/models/test_real_models.py::test_{x}" for x in ("magika", "minilm", "ocr_detector")),
    *("tests/session/test_state.py", "tests/session/test_binding.py"),
]
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
TWO_WORKERS = ["-n", "2", "--dist", "worksteal"]
QUICK = ["-m", "not models and not slow"]
# The first driver runs every mask. The floor also has bound buffers in place of addresses.
TWO_MASKS = ["--masks=full,floor", "-k", "not (bound and buffers)"]
UNMASKED = ["--masks=full", "-k", "not floor and not (bound and buffers)"]
# Where its vectors are wider than the processor's, lavapipe rounds halves away from zero.
WRONG_WITH_16_LANES = "tests/kernels/test_elementwise.py::test_halves_round_to_even"
# These emulate GPUs whose subgroups have one known width.
WITH_OWN_SUBGROUPS = ["tests/kernels/test_other_gpus.py", "tests/kernels/test_fragments.py"]
VALIDATED_TESTS = [
    *("tests/kernels", "tests/runtime", "tests/graphics/test_vulkan.py"),
    *("tests/export/test_running.py", "tests/export/test_recording.py"),
    "tests/export/test_building.py::test_cmake_builds_the_classifier_and_the_vulkan_frame",
    "--ignore=tests/kernels/test_other_gpus.py",  # emulating takes shared memory beyond the limit
    "tests/faults/test_watchdog.py::test_results_are_the_same",
    "tests/faults/test_out_of_memory.py::test_any_call_may_fail_and_nothing_is_spoilt_or_leaked",
]
PROVIDER_TESTS = ["tests/ort"]
WITHOUT_GENAI = "--ignore=tests/ort/test_genai.py"  # which needs a newer ONNX Runtime
WINDOWS_TESTS = [
    *PROVIDER_TESTS,
    *("tests/test_windows.py", "tests/targets/test_dxil.py"),
    *(f"tests/cli/test_{name}.py" for name in ("devices", "run_errors", "run_folders")),
]
# A process takes Wine ten seconds to start, so CI leaves these to a run with --windows.
LONG_UNDER_WINE = [
    "tests/ort/test_exec.py::test_all_takes_the_cpu_and_cuda_under_their_own_names",
    "tests/ort/test_exec.py::test_intercept_reaches_what_was_imported_before_it_and_children",
    "tests/ort/test_exec.py::test_our_options_are_defaults",
    "tests/ort/test_exec.py::test_terminate_ends_a_loop_and_keeps_the_gpu",
    "tests/ort/test_exec.py::test_running_out_of_memory_says_so",
    "tests/ort/test_exec.py::test_a_pools_workers_are_served_and_counted",
    "tests/ort/test_provider.py::test_a_thousand_sessions_leak_nothing",
]
PROBE = f"import sys, anygpu; sys.exit(0 if anygpu.devices('vulkan') else {HAS_NO_DEVICE})"


def pytest(arguments: list[str], variables: dict[str, str], log: IO[str] | None = None) -> int:
    command = [PYTHON, "-m", "pytest", *arguments]
    # Mesa's software driver spends more time optimising the tests' shaders than running them.
    # OpenMP's threads spin while they wait, on a core that another run needs.
    environment = {"GALLIVM_PERF": "nopt", "OMP_NUM_THREADS": "1"} | os.environ | variables
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # hundreds of processes import anygpu
    return subprocess.run(command, cwd=ROOT, env=environment, stdout=log, stderr=log).returncode


def in_turn(runs: Runs, arguments: list[str], log: IO[str] | None = None) -> int:
    failed = 0
    for title, (options, variables) in runs.items():
        print(title, file=log, flush=True)
        failed = pytest([*options, *arguments], variables, log) or failed
    return failed


def bring_browser() -> None:
    """Only the tests of `qualify`'s page need it, so the others run even if it cannot be had."""
    if any(map(shutil.which, BROWSERS)):
        return
    if system.can_install():
        system.install(["chromium", "fonts-dejavu-core"], "Chromium")
    else:
        print("Chromium is not on PATH, so tests/qualify/test_page.py will fail.", flush=True)


def bring_compiler() -> None:
    """Only the tests that run Metal and CUDA as C++ need it."""
    if not shutil.which("g++") and system.can_install():
        system.install(["g++"], "a compiler of C++")


def bring_desktop() -> None:
    """Only the tests that freeze an application and open its window need these."""
    if sys.platform == "linux" and system.can_install():
        system.install(["binutils", "fonts-dejavu-core", "xvfb"], "a display, and binutils")


def bring_emulator() -> None:
    """OpenVINO's plug-in takes only Intel's processors, so on others its test emulates one."""
    info = Path("/proc/cpuinfo")
    is_other = platform.machine() == "x86_64" and info.exists() and "Intel" not in info.read_text()
    if is_other and not shutil.which("qemu-x86_64") and system.can_install():
        system.install(["qemu-user"], "QEMU")


def bring_validation() -> None:
    """Only SlangPy's test needs this layer. Debian's is older than what SlangPy asks of Vulkan."""
    prefix, packages = CACHE / "validation", ["vulkan-validation-layers=1.4"]
    if sys.platform == "linux" and shutil.which("micromamba"):
        build_once(prefix, packages, lambda: conda.create(prefix, packages, "a validation layer"))


def bring_headers() -> None:
    """For the tests of our declarations, and a host in C. Debian's lack newer extensions."""
    prefix, packages = CACHE / "headers", ["libvulkan-headers=1.4"]
    if shutil.which("micromamba"):
        build_once(prefix, packages, lambda: conda.create(prefix, packages, "Vulkan's headers"))
        ort_tables.bring_headers()


def bring_native_tools() -> None:
    """For the tests of exported models, which are built, linted and called from C#."""
    missing = [
        x for x in ("cmake", "make", "clang-format-15", "clang-tidy-15") if not shutil.which(x)
    ]
    if missing and system.can_install():
        system.install(missing, "CMake, and tools that check C")
    prefix, packages = CACHE / "dotnet", ["dotnet-sdk=10"]
    if shutil.which("micromamba"):
        build_once(prefix, packages, lambda: conda.create(prefix, packages, ".NET"))


def this_machines_driver() -> dict[str, str]:
    has_none = subprocess.run([PYTHON, "-c", PROBE], cwd=ROOT).returncode == HAS_NO_DEVICE
    return drivers.any_driver() if has_none else {}


def driver_for_slangpy_too() -> dict[str, str]:
    """SlangPy cannot open Debian 12's software driver, and some tests need it to."""
    probe = subprocess.run([PYTHON, "-c", SLANGPY_PROBE], cwd=ROOT, capture_output=True)
    if probe.returncode and shutil.which("micromamba"):
        return drivers.conda_driver(loader=True)
    return this_machines_driver()


def quick_tests(paths: list[str]) -> list[str]:
    """As pytest's default paths, they give way to any that the user names."""
    return [*QUICK, "--override-ini", f"testpaths={' '.join(paths)}"]


def on_oldest_runtime(driver: dict[str, str]) -> Runs:
    run = [*quick_tests(PROVIDER_TESTS), WITHOUT_GENAI], driver | oldest_runtime.variables()
    return {"The provider, in the oldest ONNX Runtime": run}


def windows_tests(arguments: list[str], *corpus: str) -> list[str]:
    require(PYTHON, "-m", "tests.targets.corpus", *corpus)
    # Collecting the models' tests imports packages that this Python lacks.
    lacking = (f"--ignore=tests/ort/test_{x}.py" for x in ("models", "genai"))
    options = [*quick_tests(WINDOWS_TESTS), *lacking]
    return windows.pytest([*options, *arguments])


def on_direct3d(arguments: list[str]) -> int:
    tests = direct3d.pytest(direct3d.EVERYTHING, arguments)
    runs = [tests] if arguments else [tests, direct3d.DIFFERENTIAL]
    return windows.python(*runs, variables=direct3d.fetched_models())


def on_windows_and_the_rest(arguments: list[str], driver: dict[str, str]) -> int:
    """Wine keeps only one core busy, so the other takes the shorter runs."""
    slangpy = ["--device=slangpy-vulkan", *UNMASKED, *SLANGPY_TESTS]
    runs: Runs = {"Kernels, runtime and three real models, through SlangPy": (slangpy, driver)}
    runs |= on_oldest_runtime(driver) | other_subgroups(driver)
    with tempfile.TemporaryFile("a+", errors="replace") as log, ThreadPoolExecutor() as pool:
        rest = pool.submit(in_turn, runs, arguments, log)
        print("The installed wheel, on a Windows Python under Wine, and Direct3D 12", flush=True)
        first = windows.python(
            windows_tests([*(f"--deselect={test}" for test in LONG_UNDER_WINE), *arguments]),
            direct3d.pytest([*direct3d.PART, *UNMASKED], arguments),
            windows.pytest(["-m", "models", "tests/ort/test_hosts.py", *arguments]),
            *windows.exporting(arguments),
            variables=direct3d.fetched_models(),
        )
        second = rest.result()
        log.seek(0)
        print(log.read(), flush=True)
    return first or second


def for_all_targets(arguments: list[str]) -> int:
    slow = ["-m", "slow", "--capture=no", *arguments]
    first = pytest(["tests/targets/test_sources.py", *slow], {})
    second = windows.python(windows_tests(["tests/targets/test_dxil.py", *slow], "--all"))
    return first or second


def other_subgroups(lavapipe: dict[str, str]) -> Runs:
    """The masks without subgroups would run the same shaders at every width."""
    kernels, runs = ["--override-ini", "testpaths=tests/kernels", *UNMASKED], {}
    for lanes, others in {4: [], 16: [f"--deselect={WRONG_WITH_16_LANES}"]}.items():
        runs[f"Kernels, with subgroups of {lanes}"] = (
            [*kernels, *(f"--ignore={path}" for path in WITH_OWN_SUBGROUPS), *others],
            lavapipe | drivers.with_subgroups_of(lanes),
        )
    return runs | {"Kernels, on SwiftShader": (kernels, drivers.swiftshader())}


def everywhere(arguments: list[str]) -> int:
    """Only the newer driver has cooperative matrices; the older one runs the portable kernels."""
    debian = drivers.debian_driver(validation=True) | {"ANYGPU_VALIDATE": "1"}
    conda = drivers.conda_driver(loader=False)

    print("All tests, on conda-forge's driver", flush=True)
    first = pytest([*TWO_WORKERS, *arguments], conda)
    print("Kernels and runtime, on Debian's driver with the validation layer", flush=True)
    second = pytest([*TWO_WORKERS, *TWO_MASKS, *VALIDATED_TESTS, *arguments], debian)
    return on_windows_and_the_rest(arguments, conda) or first or second


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--all",
        action="store_true",
        help="run the full suite, and first install the tools that it needs, such as Chromium",
    )
    where.add_argument(
        "--all-drivers",
        action="store_true",
        help="test on Debian's and conda-forge's software drivers, and then as with each of the "
        "next three options and a part of the fourth, as CI does (needs apt and micromamba)",
    )
    where.add_argument(
        "--other-subgroups",
        action="store_true",
        help="run the kernels' tests with subgroups of 4 and 16, and on SwiftShader",
    )
    where.add_argument(
        "--oldest-runtime",
        action="store_true",
        help="run the provider's quick tests in the oldest ONNX Runtime that it supports",
    )
    where.add_argument(
        "--newest-torch",
        action="store_true",
        help="run the PyTorch tests on its newest release, with torchvision (several GB on Linux)",
    )
    where.add_argument(
        "--windows",
        action="store_true",
        help="run those, the Windows tests and a sample of DXIL on a Windows Python under Wine "
        "(needs apt and micromamba on x86-64)",
    )
    where.add_argument(
        "--direct3d",
        action="store_true",
        help="run the kernels, the runtime, a renderer, three real models and, without other "
        "arguments, 500 generated graphs on Direct3D 12 under Wine (needs the same)",
    )
    where.add_argument(
        "--all-targets",
        action="store_true",
        help="compile all the tests' shaders to Metal, PTX and DXIL (needs the same)",
    )
    options, arguments = parser.parse_known_args()
    if not sys.argv[1:]:
        prepare("test-quick")
        quick = [*TWO_WORKERS, *QUICK, "-k", "not slangpy"]  # which cannot open every driver
        return pytest([*quick, "@tests/quick.txt"], this_machines_driver())
    prepare("test")
    if options.windows:
        return windows.python(windows_tests(arguments), *windows.exporting(arguments))
    if options.direct3d:
        return on_direct3d(arguments)
    if options.other_subgroups:
        runs = other_subgroups(drivers.conda_driver(loader=True))
        return in_turn(runs, [*TWO_WORKERS, *arguments])
    if options.newest_torch:
        tests = ["--override-ini", "testpaths=tests/pytorch", *arguments]
        return pytest(tests, this_machines_driver() | newest_torch.variables())
    if options.oldest_runtime:
        bring_compiler()
        bring_headers()
        return in_turn(on_oldest_runtime(this_machines_driver()), arguments)
    bring_compiler()
    if options.all_targets:
        return for_all_targets(arguments)
    if not (options.all or options.all_drivers):
        return pytest(arguments, driver_for_slangpy_too())
    bring_browser()
    bring_desktop()
    bring_emulator()
    bring_validation()
    bring_headers()
    bring_native_tools()
    if options.all_drivers:
        return everywhere(arguments)
    return pytest([*TWO_WORKERS, *arguments], driver_for_slangpy_too())


if __name__ == "__main__":
    sys.exit(main())
