"""Upscale 4× with two sessions. The picture between them never leaves the device."""

import argparse
from pathlib import Path

import anygpu

MODEL = Path(__file__).with_name("upscaler.onnx")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture")
    parser.add_argument("output")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args(arguments)

    device = anygpu.Device(options.device)
    first = anygpu.Session(MODEL, device)
    second = anygpu.Session(MODEL, device, precision="fp16")  # it has four times the work

    doubled = first.run({"image": options.picture}, outputs={"upscaled": "tensor"})["upscaled"]
    second.run({"image": doubled}, outputs={"upscaled": options.output})
    print(f"Wrote {options.output}, by way of {doubled} on {device.info.id}")


if __name__ == "__main__":
    main()
