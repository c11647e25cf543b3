"""Name what photos show, with the model that export_resnet.py writes. They run as one batch."""

import argparse

import numpy as np

import anygpu

IMAGENET = anygpu.ImageFormat(
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
    fit="crop",
    centre=0.875,
    filter="bicubic",
)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="+")
    parser.add_argument("--model", default="resnet50.onnx")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args(arguments)

    session = anygpu.Session(options.model, options.device, images=IMAGENET)
    labels = session.metadata["labels"].splitlines()
    batch = session.run({"pixel_values": options.photos})["logits"]
    for photo, logits in zip(options.photos, batch, strict=True):
        probability = 1 / np.exp(logits - logits.max()).sum()
        print(f"{photo}: {labels[logits.argmax()]} ({probability:.0%})")


if __name__ == "__main__":
    main()
