"""Double the size of a picture of any size, in tiles. Its transparency is kept."""

import argparse
from pathlib import Path

import anygpu

MODEL = Path(__file__).with_name("upscaler.onnx")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture")
    parser.add_argument("output")
    parser.add_argument("--tile", type=int, default=1024, help="the side of a tile, in pixels")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args(arguments)

    # The model's metadata gives its range and colour order. It sees 4 pixels in each direction.
    tiles = anygpu.ImageFormat(fit="tile", size=(options.tile, options.tile), overlap=8)
    session = anygpu.Session(MODEL, options.device, precision="fp16", images=tiles)
    session.run({"image": options.picture}, outputs={"upscaled": options.output})
    print(f"Wrote {options.output}, on {session.report().device}")


if __name__ == "__main__":
    main()
