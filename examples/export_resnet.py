"""Export microsoft/resnet-50 to ONNX, with its labels in the metadata.

It needs torch and transformers, and downloads about 100 MB.
"""

import argparse
import warnings

import onnx
import torch
from transformers import ResNetForImageClassification

REPOSITORY, REVISION = "microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", default="resnet50.onnx")
    path = parser.parse_args(arguments).output

    model = ResNetForImageClassification.from_pretrained(REPOSITORY, revision=REVISION).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            torch.zeros(1, 3, 224, 224),
            path,
            input_names=["pixel_values"],
            output_names=["logits"],
            dynamic_axes={"pixel_values": {0: "batch"}, "logits": {0: "batch"}},
            dynamo=False,
        )
    proto = onnx.load(path)
    labels = [model.config.id2label[number] for number in range(model.config.num_labels)]
    onnx.helper.set_model_props(proto, {"labels": "\n".join(labels)})
    onnx.save(proto, path)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
