"""Classify a folder of photos on Ray Data, with the model that export_resnet.py writes."""

import argparse
import csv
import io
import os
import sys
from unittest import mock

import numpy as np
from classify import IMAGENET
from PIL import Image

import anygpu

COLUMNS = ("path", "label", "probability", "error")
ENDINGS = ["jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff"]


class Classifier:
    """Ray makes one in each worker. The session comes pickled, and opens that machine's GPU."""

    def __init__(self, session):
        self.session, self.labels = session, session.metadata["labels"].splitlines()

    def __call__(self, batch):
        rows, photos = [], []
        for path, data in zip(batch["path"], batch["bytes"], strict=True):
            row = dict(zip(COLUMNS, (path, "", np.nan, ""), strict=True))
            rows.append(row)
            try:
                photos.append((row, decoded(data)))
            except Exception as error:  # Pillow reports damage with errors of many types
                is_unknown = isinstance(error, Image.UnidentifiedImageError)
                row["error"] = "it is not an image" if is_unknown else str(error)
        if photos:
            self.classify(photos)
        return {name: np.array([row[name] for row in rows]) for name in COLUMNS}

    def classify(self, photos):
        """They may differ in size, since the GPU resizes each."""
        inputs = {self.session.inputs[0].name: [photo for _, photo in photos]}
        scores = self.session.run(inputs)[self.session.outputs[0].name]
        for (row, _), logits in zip(photos, scores, strict=True):
            row["label"] = self.labels[logits.argmax()]
            row["probability"] = round(float(1 / np.exp(logits - logits.max()).sum()), 4)


def decoded(data):
    photo = Image.open(io.BytesIO(data))
    photo.load()
    return photo


def started_ray(address, workers):
    """A cluster's, or else one that keeps to this machine."""
    if address is None:  # these are read as Ray is imported
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, it means loopback
    import ray

    if address is not None:
        ray.init(address)
        return ray
    # Even with no dashboard and no statistics, that server would ask clouds for their metadata.
    with mock.patch("ray._private.services.start_api_server", return_value=("", None)):
        cores = max(os.cpu_count() or 1, workers + 1)  # one is for reading files
        ray.init("local", num_cpus=cores, include_dashboard=False)
    return ray


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("-o", "--output", default="labels.csv")
    parser.add_argument("--model", default="resnet50.onnx")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=32, help="photos in a run")
    parser.add_argument("--address", help="of a Ray cluster; by default, it starts a local one")
    parser.add_argument("--gpus", type=float, default=0, help="what Ray reserves for each worker")
    options = parser.parse_args(arguments)

    session = anygpu.Session(options.model, options.device, images=IMAGENET)
    ray = started_ray(options.address, options.workers)
    files = ray.data.read_binary_files(options.folder, include_paths=True, file_extensions=ENDINGS)
    results = files.map_batches(
        Classifier,
        fn_constructor_args=[session],
        batch_size=options.batch,
        compute=ray.data.ActorPoolStrategy(size=options.workers),
        num_gpus=options.gpus,
    )

    done = failed = 0
    with open(options.output, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        for row in results.iter_rows():
            if row["error"]:
                print(f"{row['path']}: {row['error']}", file=sys.stderr)
                del row["probability"]
            writer.writerow(row)
            done, failed = done + 1, failed + bool(row["error"])
    print(f"{done - failed} of {done} files are classified in {options.output}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
