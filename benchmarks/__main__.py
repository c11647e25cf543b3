"""Times anygpu beside its peers, and checks every result. Exits with 1 if any is wrong."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import hardware, report, results, schedule
from benchmarks.cells import Cell
from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import GROUPS, SETS, WORKLOADS, select


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    usual = [name for name, entry in CONTENDERS.items() if entry.default]
    add(
        "--workloads",
        nargs="+",
        choices=[*SETS, *GROUPS, *WORKLOADS],
        default=list(GROUPS),
        metavar="NAME",
        help=f"{', '.join([*SETS, *GROUPS])}, or their members, such as bert-32; default: all",
    )
    add("--held-out", action="store_true", help="include the models that are not to be tuned for")
    add("--contenders", nargs="+", choices=CONTENDERS, default=usual, help="default: all but cpu")
    add("--device", default="auto", help="anygpu's device; the peers use their default GPU")
    add("--keep", type=Path, metavar="FOLDER", help="keep and reuse models and references here")
    add("--json", type=Path, default="benchmark.json", metavar="FILE", help="default: %(default)s")
    add(
        "--timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="for loading a cell, and again for timing it; default: %(default)s",
    )
    add(
        "--processes",
        type=_positive,
        default=hardware.room_for_processes(),
        metavar="COUNT",
        help="how many hold models at once; lower it if memory runs out; default: %(default)s",
    )
    return parser.parse_args(arguments)


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, but got {text!r}")
    return int(text)


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    machine = hardware.describe()
    found = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).resolve()
        cells = [
            Cell(workload, contender, options.device, folder)
            for workload in select(options.workloads, held_out=options.held_out)
            for contender in workload.contenders
            if contender in options.contenders
        ]
        for result in schedule.run(cells, schedule.Limits(options.processes, options.timeout)):
            found.append(result)
            # Written every time, so that a run cut short keeps what it has measured.
            results.save(options.json, found, machine)
    print(report.markdown(found))
    return int(any(result.wrong for result in found))


if __name__ == "__main__":
    sys.exit(main())
