"""Run PyTorch's OpInfo suite on the device that ANYGPU_DEVICE names, and compare with the CPU."""

import argparse
import importlib
import os
import time
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.pytorch.opinfo", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="patterns of entries, such as 'special.*'")
    add("--skip", nargs="+", default=[], metavar="NAME", help="patterns of entries to leave out")
    add("--jobs", type=int, default=os.cpu_count(), help="processes (default: one a core)")
    add("--samples", type=int, help="a seeded choice of at most this many samples an entry")
    add("--seed", type=int, default=0, help="of that choice")
    add("--dtype", default="float32")
    add("--json", type=Path, metavar="FILE", help="write every entry's outcomes here")
    add("--deadline", type=float, metavar="SECONDS", help="then report what has finished")
    add("--verbose", action="store_true", help="print each failing sample, with its traceback")
    options = parser.parse_args()
    deadline = None if options.deadline is None else time.monotonic() + options.deadline

    # PyTorch reads these at import. The suite adds samples for CUDA if it finds it.
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    # Before the device is added, or the suite would look for the GPU, and no worker could fork.
    importlib.import_module("tests.pytorch.opinfo.entries")
    from tests.pytorch.opinfo import running

    return running.run(options, deadline)


if __name__ == "__main__":
    raise SystemExit(main())
