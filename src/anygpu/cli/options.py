"""The arguments that several commands share."""

import enum
from typing import Annotated, Any

import typer


class PrecisionName(enum.Enum):
    MODEL = "model"
    FP16 = "fp16"


def repeated(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help)


Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://owner/repository/file.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT", help="Images, .npy or .npz files: in the model's order, or as NAME=FILE."
    ),
]
Sizes = Annotated[
    list[str] | None,
    typer.Option(
        "--size",
        metavar="NAME=SIZE",
        help="For inputs that are made up: a named size, as in length=128, "
        "or an input's shape, as in image=1x3x224x224.",
    ),
]
Device = Annotated[
    str, typer.Option(help="auto, cpu, npu, an API (vulkan), or one that 'anygpu devices' lists.")
]
Precision = Annotated[
    PrecisionName, typer.Option(help="The model's own, or float16 where that is safe.")
]
Fallback = Annotated[
    bool, typer.Option(help="Use the CPU for what the GPU cannot run, instead of failing.")
]
Metacommands = Annotated[
    bool, typer.Option(help="Use the GPU's special hardware as well as portable kernels.")
]
