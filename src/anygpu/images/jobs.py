"""What the conversion of pictures asks of whoever runs the model."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from anygpu.activity import Progress
from anygpu.module.module import Key
from anygpu.onnx.conversion import Conversion
from anygpu.runtime.device.device import Device
from anygpu.runtime.memory.tensor import Tensor

Data = dict[Key, Any]


class Job(NamedTuple):
    data: Data
    carried: Mapping[str, str]  # the input that each output becomes in the next run
    before: tuple[Conversion, ...] = ()
    after: tuple[Conversion, ...] = ()


class Log(Protocol):
    targets: Mapping[Key, Tensor | None]
    assumptions: list[str]
    progress: Progress | None


class Executor(Protocol):
    device: Device

    def run(self, job: Job, log: Any) -> Data:
        """The outputs, or what they were converted to."""

    def convert(self, conversion: Conversion, data: Data, log: Any) -> Data:
        """Run a conversion without the model."""
