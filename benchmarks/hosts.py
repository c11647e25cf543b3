"""Times the provider beside our own interfaces: from C, and through onnxruntime-genai."""

import argparse
import statistics
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

import anygpu
import anygpu.ort
from benchmarks.language import ours
from benchmarks.language.shapes import SHAPES, write
from benchmarks.models import TOLERANCE, relative_error
from benchmarks.prepare import model_and_inputs
from benchmarks.targets import SIX
from tests.ort import hosting

_NAME = "AnyGpuExecutionProvider"
_RUNS, _REPLIES = 300, 3


def _from_c(workload: str, host: Path, folder: Path) -> str:
    """The best of many runs, for each."""
    model, inputs = model_and_inputs(workload, folder)
    with anygpu.Session(model, "vulkan", fallback=False) as session:
        (expected,) = session.run(inputs).values()
        own = min(timeit.repeat(lambda: session.run(inputs), number=1, repeat=_RUNS)) * 1e3
    result, data = hosting.run(host, anygpu.ort.library_path(), model, inputs, folder, _RUNS)
    if data is None:
        raise SystemExit(result.stderr)
    if not relative_error(np.frombuffer(data, expected.dtype), expected.ravel()) <= TOLERANCE:
        raise SystemExit(f"{workload} is wrong from C")
    return f"| {workload}, ms | {own:.3f} | {float(result.stdout):.3f} |"


def _through_genai(name: str, folder: Path, lengths: list[int], count: int) -> list[str]:
    import onnxruntime_genai as genai

    if not (folder / "genai_config.json").exists():
        write(SHAPES[name], folder)
    timed = ours.Timed(SHAPES[name], folder, anygpu.Device("vulkan"))
    timed.compile(1, count + 1)
    own, expected = timed.generating(0, count), timed.model.generate([7], max_tokens=2).tokens

    genai.register_execution_provider_library(_NAME, anygpu.ort.library_path())
    (config := genai.Config(str(folder))).append_provider(_NAME)
    model = genai.Model(config)

    def speed(length: int) -> float:
        (parameters := genai.GeneratorParams(model)).set_search_options(max_length=length)
        (generator := genai.Generator(model, parameters)).append_tokens([7])
        generator.generate_next_token()
        start = time.perf_counter()
        for _ in range(count):
            generator.generate_next_token()
        seconds = time.perf_counter() - start
        if generator.get_sequence(0)[1:3].tolist() != expected:
            raise SystemExit("onnxruntime-genai's tokens differ")
        return count / seconds

    speeds = {x: statistics.median(speed(x) for _ in range(_REPLIES)) for x in lengths}
    return [
        f"| {name}, max_length {x:,}, tokens/s | {own:,.0f} | {y:,.0f} |" for x, y in speeds.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.hosts", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="*", default=SIX, help="to run from C")
    add("--shapes", nargs="*", choices=SHAPES, default=["1b"], help="to run in onnxruntime-genai")
    add("--lengths", nargs="+", type=int, default=[256, 8192], help="its max_length")
    add("--tokens", type=int, default=128)
    add("--host", type=Path, help="tests/ort/host.c, if it has been built elsewhere")
    add("--keep", type=Path, metavar="FOLDER", help="keep and reuse the models here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        print("| Measure | anygpu's own interface | The provider |\n|---|--:|--:|")
        for name in options.shapes:
            rows = _through_genai(name, folder / name, options.lengths, options.tokens)
            print(*rows, sep="\n", flush=True)
        host = options.host or hosting.built(Path(temporary))
        for workload in options.workloads:
            print(_from_c(workload, host, folder), flush=True)


if __name__ == "__main__":
    main()
