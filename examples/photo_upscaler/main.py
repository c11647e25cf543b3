"""A window that doubles the size of photos. `scripts/freeze.py` makes an application of it."""

import argparse
import sys
import tkinter as tk
from pathlib import Path

import robot
from window import Window

HERE = Path(__file__).parent
IS_FROZEN = getattr(sys, "frozen", False)
MODEL = (HERE if IS_FROZEN else HERE.parent) / "upscaler.onnx"
SHADERS = HERE / "shaders" if IS_FROZEN else None


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path)
    parser.add_argument("--drive", nargs="+", type=robot.step, metavar="STEP", help=robot.HELP)
    parser.add_argument("--log", type=Path, help="a JSON file of the window after each step")
    options = parser.parse_args(arguments)

    root = tk.Tk(className="Photo upscaler")
    window = Window(root, MODEL, SHADERS)
    if options.photo:
        window.open(options.photo)
    if options.drive:
        return robot.Robot(window, options.log).run(options.drive)
    root.mainloop()
    return 0


if __name__ == "__main__":
    sys.exit(main())
