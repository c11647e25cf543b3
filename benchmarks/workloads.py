"""What is measured, and who takes part. The most important comes first, and is timed first."""

from dataclasses import dataclass, replace

from benchmarks.models import Inference


@dataclass(frozen=True)
class Workload:
    name: str
    measure: str  # a function of measure.py
    contenders: tuple[str, ...]
    inference: Inference | None = None
    shape: tuple[int, ...] = ()  # of a kernel's operands
    own_process: bool = False


def _latency(inferences: list[Inference], *contenders: str) -> list[Workload]:
    return [Workload(each.name, "latency", (*contenders, "cpu"), each) for each in inferences]


SIX = [Inference(model, batch) for model in ("resnet50", "bert", "minilm") for batch in (1, 32)]

GROUPS = {
    "six": _latency(SIX, "anygpu", "portable", "webgpu", "eager", "cuda-graph", "compile"),
    "matmul": [Workload("matmul", "matmul", ("anygpu", "eager"), shape=(4096, 4096))],
    "float32": _latency(
        [replace(each, precision="float32") for each in SIX], "anygpu", "cuda-graph"
    ),
}
WORKLOADS = {workload.name: workload for group in GROUPS.values() for workload in group}
INFERENCES = {each.inference.name: each.inference for each in WORKLOADS.values() if each.inference}


def select(names: list[str]) -> list[Workload]:
    """Return the workloads that are named, alone or by their group."""
    return [
        workload
        for group, members in GROUPS.items()
        for workload in members
        if group in names or workload.name in names
    ]
