"""Read the level lines of text in a picture, with PaddleOCR's detector and recogniser.

The models come with `pip install --no-deps rapidocr==3.10.0`. SciPy finds the regions.
"""

import argparse
import importlib.util
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage

import anygpu

DETECTOR, RECOGNISER = "PP-OCRv6_det_small.onnx", "PP-OCRv6_rec_small.onnx"
TEXT_THRESHOLD = 0.3
GROWTH = 1.6  # of a region's area over its perimeter: the detector marks only a line's core


def find_lines(detector, page):
    """A box for each line, in the page's pixels and from the top down."""
    [probabilities] = detector.run({"x": page}).values()
    regions, _ = ndimage.label(probabilities[0, 0] > TEXT_THRESHOLD)
    boxes = []
    for rows, columns in ndimage.find_objects(regions):
        width, height = columns.stop - columns.start, rows.stop - rows.start
        if min(width, height) > 2:
            margin = GROWTH * width * height / (2 * (width + height))
            core = np.array([columns.start, rows.start, columns.stop, rows.stop])
            boxes.append(core + margin * np.array([-1, -1, 1, 1]))
    return detector.placement(page).to_picture(np.reshape(boxes, (-1, 4))).round().astype(int)


def read_line(recogniser, pixels):
    """The best class at each step, without repeats and without the blank, which is class 0."""
    alphabet = ["", *recogniser.metadata["character"].split("\n"), " "]
    [scores] = recogniser.run({"x": pixels}).values()
    best = scores[0].argmax(axis=1)
    return "".join(alphabet[number] for number in best[np.diff(best, prepend=-1) != 0]).strip()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture")
    parser.add_argument("--models", type=Path, help="their folder, if not rapidocr's")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args(arguments)
    package = importlib.util.find_spec("rapidocr")
    if not (options.models or package):
        parser.error("install rapidocr, or give --models")
    folder = options.models or Path(package.origin).with_name("models")

    paddle = {"range": (-1, 1), "channels": "bgr"}
    pages, lines = anygpu.ImageFormat(**paddle, multiple=32), anygpu.ImageFormat(**paddle)
    detector = anygpu.Session(folder / DETECTOR, options.device, images=pages)
    # This one fixes its height, so each line is scaled to that and keeps its proportions.
    recogniser = anygpu.Session(folder / RECOGNISER, options.device, images=lines)

    with Image.open(options.picture) as image:
        page = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    for left, top, right, bottom in find_lines(detector, page):
        print(read_line(recogniser, page[top:bottom, left:right]))


if __name__ == "__main__":
    main()
