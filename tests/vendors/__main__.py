"""Build models' pipelines with another GPU's driver, and list those that spill registers.

It installs the drivers first, which needs Debian on x86-64. Nothing is executed.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

import anygpu
from tests.vendors import compiling, python_on

_PRECISIONS = {"float16": "fp16", "float32": "model"}
_INSIDE = "--inside"


def _parser():
    parser = argparse.ArgumentParser("python -m tests.vendors", description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--gpu", required=True, help="such as amd:navi31, intel:lnl or apple:m1")
    parser.add_argument("--json", type=Path, help="write a row for each pipeline to this file")
    parser.add_argument(
        "--precision",
        action="append",
        choices=_PRECISIONS,
        help="float16 unless given; float32 takes a model as it is",
    )
    parser.add_argument(
        "--size", action="append", default=[], help="NAME=128 or NAME=1x3x224x224, if it is open"
    )
    parser.add_argument(_INSIDE, action="store_true", help=argparse.SUPPRESS)
    return parser


def _report(options):
    device, backend = compiling.opened()
    print(f"{device.info.name}, {device.info.driver}", flush=True)
    rows = []
    for model in options.models:
        for name in options.precision or ["float16"]:
            own = list(compiling.rows_of(device, backend, model, _PRECISIONS[name], options.size))
            families = Counter(row["kernel"].split()[0] for row in own)
            listed = ", ".join(f"{count} {family}" for family, count in families.items())
            print(f"{model.name} in {name}: {listed}", flush=True)
            for row in own:
                if row["spills"]:
                    print(f"  {row['kernel']}: {row['spills']} spills", flush=True)
            rows += [row | {"precision": name} for row in own]
    print(f"{sum(bool(row['spills']) for row in rows)} of {len(rows)} pipelines spill")
    for reason in backend.refusals:
        print(f"The driver refused a pipeline: {reason}")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


def main():
    options = _parser().parse_args()
    if not options.inside:
        return python_on(options.gpu, "-m", "tests.vendors", _INSIDE, *sys.argv[1:]).returncode
    try:
        return _report(options)
    except anygpu.Error as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main())
