"""Times exported models from C beside `Session`, their start, and the recording of a frame."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

import anygpu
from anygpu.runtime.plans import waiting_for_the_best
from benchmarks import prepare, timing
from benchmarks.models import TOLERANCE, relative_error
from benchmarks.targets import SIX
from benchmarks.workloads import INFERENCES

ROOT = Path(__file__).parents[1]
_RUNS, _STARTS, _FRAME = 300, 5, (960, 540)
_EMPTY = '<ir_version: 9, opset_import: ["": 17]> empty (float[1] x) => (float[1] y) {y = Neg(x)}'


def _export(folder: Path, *arguments: object) -> list[Path]:
    """Gives the sources."""
    command = [sys.executable, "-m", "anygpu", "export", "-o", folder, *arguments]
    subprocess.run([*map(str, command)], check=True, stdout=subprocess.DEVNULL)
    return sorted(folder.glob("*.c"))


def _built(workload: str, folder: Path, options: list[str]) -> Path:
    model, _ = prepare.model_and_inputs(workload, folder)
    (own := folder / workload).mkdir(exist_ok=True)
    onnx.save(onnx.parser.parse_model(_EMPTY), own / "empty.onnx")
    sources = _export(own, shutil.copy(model, own / "timed.onnx"), own / "empty.onnx", *options)
    program = Path(__file__).with_suffix(".c")
    subprocess.run(
        ["cc", "-O2", "-I", own, program, *sources, "-lm", "-o", own / "timed"], check=True
    )
    return own


def _timed(workload: str, own: Path) -> str:
    model, inputs = prepare.model_and_inputs(workload, own.parent)
    with anygpu.Session(model, "vulkan", fallback=False) as session:
        with waiting_for_the_best():
            (expected,) = session.run(inputs).values()
        timing.warm_up(lambda: session.run(inputs))
        theirs = timeit.repeat(lambda: session.run(inputs), number=1, repeat=_RUNS)
    given: list[object] = []
    for number, (name, array) in enumerate(inputs.items()):
        np.ascontiguousarray(array).tofile(path := own / f"input{number}")
        given += name, path, ",".join(map(str, array.shape))

    def launch(runs: int) -> tuple[float, list[float]]:
        command = [
            own / "timed",
            own / "timed.weights",
            own / "cache",
            runs,
            own / "output",
            *given,
        ]
        start = time.monotonic()
        device, first, *times = map(float, subprocess.check_output([*map(str, command)]).split())
        return first - start - device, times

    shutil.rmtree(own / "cache", ignore_errors=True)
    cold, ours = launch(_RUNS)
    result = np.fromfile(own / "output", expected.dtype)
    if not relative_error(result, expected.ravel()) <= TOLERANCE:
        raise SystemExit(f"{workload} is wrong from C")
    warm = statistics.median(launch(0)[0] for _ in range(_STARTS))
    times = (f"{statistics.median(x) * 1e3:.3f} ({max(x) * 1e3:.2f})" for x in (theirs, ours))
    return f"| {workload} | {' | '.join(times)} | {cold:.2f} | {warm:.3f} |"


def _frame(folder: Path, headers: Path, options: list[str]) -> str:
    own, examples = folder / "frame", ROOT / "examples"
    pictures = "--picture=image=rgba8", "--picture=upscaled=rgba8", "--precision=fp16"
    sources = _export(own, examples / "upscaler.onnx", *pictures, *options)
    subprocess.run(["cc", "-c", "-O2", *sources], cwd=own, check=True)
    command = ["c++", "-O2", "-I", own, "-I", headers, examples / "export/frame_vulkan.cpp"]
    loader = [f"-L{x}" for x in os.environ.get("LD_LIBRARY_PATH", "").split(":") if x]
    objects = (x.with_suffix(".o") for x in sources)
    subprocess.run(
        [*command, *objects, *loader, "-l:libvulkan.so.1", "-o", own / "frame"], check=True
    )
    Image.open(examples / "chelsea.png").convert("RGB").resize(_FRAME).save(own / "small.ppm")
    command = [own / "frame", own / "upscaler.weights", own / "small.ppm", own / "large.ppm"]
    return subprocess.check_output([*command, f"{_RUNS}"], text=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.exported", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="*", default=SIX)
    add("--profile", action="append", default=[], help="export only these, which is quicker")
    add("--headers", type=Path, default=ROOT / ".cache/headers/include", help="of Vulkan")
    add("--keep", type=Path, metavar="FOLDER", help="keep and reuse the models here")
    options = parser.parse_args()
    profiles = [f"--profile={name}" for name in options.profile]
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(os.cpu_count()) as pool:
        folder = (options.keep or Path(temporary)).absolute()
        files = [prepare.Files(INFERENCES[name], folder) for name in options.workloads]
        for made in prepare.start(pool, onnx=files, references=()).values():
            made.result()
        built = [*pool.map(lambda name: _built(name, folder, profiles), options.workloads)]
        print("| Median (worst), ms | `Session` | From C | Cold start, s | Warm start, s |")
        print("|---|--:|--:|--:|--:|")
        for name, own in zip(options.workloads, built, strict=True):
            print(_timed(name, own), flush=True)
        print(f"\n{_frame(folder, options.headers.absolute(), profiles)}", end="")


if __name__ == "__main__":
    main()
