"""What a report holds. These fields are the stored format: a new one needs a default."""

import sys
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Amount = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
Status = Literal["ran", "unavailable", "failed", "crashed", "hung"]
Verdict = Literal["right", "rounding", "wrong", "unchecked"]
Cause = Literal["node", "fusion", "accumulation", "tie"]


@dataclass
class ModelIdentity:
    name: str
    sha256: str
    nodes: Count


@dataclass
class InputInfo:
    name: str
    dtype: str
    shape: list[Count]
    made_up: bool


@dataclass
class Contender:
    """A device of anygpu's, or a provider of ONNX Runtime's."""

    id: str
    runtime: str  # anygpu or onnxruntime
    backend: str
    name: str
    vendor: str = ""
    kind: str = ""
    driver: str = ""
    default: bool = False  # what the device `auto` means on its machine

    @property
    def is_gpu(self) -> bool:
        return self.kind not in ("cpu", "software")


@dataclass
class FallbackNode:
    node: str
    op: str
    reason: str


@dataclass
class RunTimes:
    cold_ms: Amount
    median_ms: Amount
    p99_ms: Amount
    runs: Count
    ratio: Amount | None = None  # to the machine's lowest median that was not wrong


@dataclass
class MemoryUse:
    host_bytes: Count | None
    device_bytes: Count | None


@dataclass
class Difference:
    """The first node that differs."""

    node: str
    op: str
    cause: Cause
    detail: str
    kernel: str | None = None
    metacommand: bool = False
    fused: list[str] = field(default_factory=list)  # all the nodes that the kernel computed


@dataclass
class Correctness:
    verdict: Verdict
    detail: str
    error: Amount | None = None
    difference: Difference | None = None
    portable_right: bool | None = None


@dataclass
class Result:
    contender: Contender
    status: Status
    error: str | None = None
    fallbacks: list[FallbackNode] | None = None
    timing: RunTimes | None = None
    memory: MemoryUse | None = None
    check: Correctness | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def wrong(self) -> bool:
        return self.check is not None and self.check.verdict == "wrong"

    @property
    def sound(self) -> bool:
        return self.status == "ran" and not self.wrong

    @property
    def broken(self) -> bool:
        """A provider that refuses a model is no fault of the machine's."""
        refused = self.status == "failed" and self.contender.runtime == "anygpu"
        return refused or self.status in ("crashed", "hung")


@dataclass
class MachineReport:
    label: str
    share: Amount  # of the installed base, from 0 to 1
    system: str
    date: str
    anygpu: str
    reference: str
    results: list[Result]
    notes: list[str] = field(default_factory=list)


@dataclass
class QualifyReport:
    model: ModelIdentity
    precision: str
    inputs: list[InputInfo]
    machines: list[MachineReport]
