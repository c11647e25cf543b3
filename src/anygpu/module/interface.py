"""What a model says about itself, its inputs and its outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from anygpu.ir.dtypes import DType

Kind = Literal["tensor", "image", "sequence", "map", "optional"]


@dataclass(frozen=True)
class ModelInfo:
    """A model's own description. What its author left out is empty, or 0."""

    name: str
    description: str
    producer: str
    domain: str
    version: int
    opsets: Mapping[str, int]


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model.

    Attributes:
        dtype: None if it is not a tensor.
        shape: Each size is a number, a name, or None if the model does not say.
        kind: `tensor`, `image`, `sequence` (a list), `map` (a dict) or `optional`.
        type: As ONNX writes it, such as `seq(map(int64,tensor(float)))`.
    """

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None
    kind: Kind = "tensor"
    type: str = ""
    description: str = ""


class Interface(Struct, frozen=True):
    """All that a session needs of a model until it has to compile."""

    info: ModelInfo
    metadata: dict[str, str]
    inputs: dict[str, TensorInfo]  # also those that have a weight, and so may be left out
    required: tuple[str, ...]
    outputs: tuple[TensorInfo, ...]
    files: dict[str, int]  # the bytes in each of its files of weights
    # A description of the first node of each domain and operator that is not implemented.
    unimplemented: dict[tuple[str, str], str]
