"""Set anygpu up in .venv, upscale a photo 2×, and say which device did it and how fast."""

import argparse
import subprocess
import sys
from pathlib import Path

from environment import ROOT, prepare

EXAMPLES = ROOT / "examples"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "photo", nargs="?", type=Path, default=EXAMPLES / "chelsea.png", help="default: a cat"
    )
    parser.add_argument("-o", "--output", default="upscaled.png", help="default: %(default)s")
    parser.add_argument("--device", default="auto", help="default: the best GPU, or else the CPU")
    arguments = parser.parse_args()
    if not arguments.photo.is_file():
        parser.error(f"there is no file {arguments.photo}")

    command = [prepare("cpu"), "-m", "anygpu", "run", EXAMPLES / "upscaler.onnx"]
    options = [f"--output={arguments.output}", f"--device={arguments.device}"]
    return subprocess.run([*command, f"image={arguments.photo}", *options]).returncode


if __name__ == "__main__":
    sys.exit(main())
