"""Times anygpu beside its peers, and checks every result. Exits with 1 if any is wrong."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import hardware, report
from benchmarks.contenders import CONTENDERS
from benchmarks.isolation import run_isolated
from benchmarks.measure import Result
from benchmarks.prepare import prepare
from benchmarks.workloads import WORKLOADS, Inference, Workload


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    usual = [name for name, entry in CONTENDERS.items() if entry.default]
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    add("--contenders", nargs="+", choices=CONTENDERS, default=usual, help="default: all but cpu")
    add("--device", default="auto", help="anygpu's device; the peers use their default GPU")
    add("--keep", type=Path, metavar="FOLDER", help="keep and reuse models and references here")
    add("--json", type=Path, default="benchmark.json", metavar="FILE", help="default: %(default)s")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for each measurement")
    return parser.parse_args(arguments)


def run(options: argparse.Namespace, folder: Path) -> Iterator[Result]:
    workloads = [each for name, each in WORKLOADS.items() if name in options.workloads]
    contenders = {name: each for name, each in CONTENDERS.items() if name in options.contenders}
    models = [workload for workload in workloads if isinstance(workload, Inference)]
    start = time.monotonic()

    def progress(message: str) -> None:
        print(f"[{time.monotonic() - start:4.0f} s] {message}", file=sys.stderr, flush=True)

    progress("preparing models and references")
    prepare(models, folder, onnx=any(entry.reads_onnx for entry in contenders.values()))
    for name, entry in contenders.items():
        progress(f"starting {name}")
        entered: list[Workload] = workloads if entry.matmul_title else [*models]
        for result in run_isolated(name, entered, folder, options.device, options.timeout):
            progress(f"{name}, {result.workload}: {_outcome(result)}")
            yield result


def _outcome(result: Result) -> str:
    if result.timing is None:
        return result.note
    verdict = "WRONG RESULT, " if result.wrong else ""
    return f"{verdict}{result.timing.median_ms:.3f} ms, error {result.error:.1e}"


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    machine = hardware.describe()
    options.json.parent.mkdir(parents=True, exist_ok=True)
    results = []
    with tempfile.TemporaryDirectory() as temporary:
        for result in run(options, options.keep or Path(temporary)):
            results.append(result)
            # Written every time, so that a run cut short keeps what it has measured.
            options.json.write_text(json.dumps(report.document(results, machine), indent=2) + "\n")
    print(report.markdown(results))
    return int(any(result.wrong for result in results))


if __name__ == "__main__":
    sys.exit(main())
