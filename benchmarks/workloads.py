"""What is measured, and who takes part. The most important comes first, and is timed first."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from benchmarks.architectures import ARCHITECTURES, FIELDS, first_by_digest
from benchmarks.models import Inference


@dataclass(frozen=True)
class Training:
    name: str
    network: str  # a class of networks/trained.py
    batch: tuple[int, int]  # how many examples, and the side or the length of each
    sizes: tuple[object, ...] = ()  # the network's arguments


@dataclass(frozen=True)
class Workload:
    name: str
    measure: str  # a function of measure.py
    contenders: tuple[str, ...]
    inference: Inference | None = None
    shape: tuple[int, ...] = ()  # of a kernel's operands
    own_process: bool = False
    training: Training | None = None


def _latency(inferences: list[Inference], *contenders: str) -> list[Workload]:
    return [Workload(each.name, "latency", (*contenders, "cpu"), each) for each in inferences]


def _bandwidth(operation: str, *contenders: str) -> Workload:
    # 256 MiB a tensor, so that no cache holds much of it.
    return Workload(operation, "bandwidth", contenders, shape=(32768, 4096))


def _memory(each: Inference) -> Workload:
    return Workload(f"{each.name}-memory", "memory", ("anygpu", "eager"), each, own_process=True)


def _training(each: Training) -> Workload:
    contenders = ("torch-eager", "torch-compiled", "eager")
    return Workload(each.name, "training", contenders, own_process=True, training=each)


THREE = ("resnet50", "bert", "minilm")
SIX = [Inference(model, batch) for model in THREE for batch in (1, 32)]
OTHERS = [Inference("whisper"), Inference("upscaler"), Inference("ocr", 6)]
QDQ = [Inference("resnet50", 32, "qdq"), Inference("bert", 32, "qdq")]

PEERS = ("webgpu", "eager", "cuda-graph", "compile", "compile-graph")


def _field(models: Iterable[str]) -> list[Workload]:
    workloads = []
    for model in models:
        # torch.compile refuses recurrent layers.
        peers = [x for x in PEERS if model != "lstm" or not x.startswith("compile")]
        workloads += _latency([Inference(model, ARCHITECTURES[model].batch)], "anygpu", *peers)
    return workloads


GROUPS = {
    "six": _latency(
        SIX,
        *("anygpu", "portable", "slangpy-vulkan", "cuda", "provider"),
        *PEERS,
    ),
    **{name: _field(models) for name, models in FIELDS.items()},
    "qdq": _latency(QDQ, "anygpu"),
    "matmul": [
        Workload(name, "matmul", ("anygpu", "eager"), shape=(4096, 4096))
        for name in ("matmul", "matmul-bfloat16")
    ],
    "decoding": [
        Workload(
            "smollm2",
            "decoding",
            ("anygpu", "cuda-graph", "compile", "compile-graph"),
            Inference("smollm2"),
        ),
        Workload("smollm2-int4", "decoding", ("anygpu",), Inference("smollm2", precision="int4")),
    ],
    "bandwidth": [
        _bandwidth("copy", "anygpu", "eager"),
        *(_bandwidth(operation, "anygpu") for operation in ("add", "layer-norm", "softmax")),
    ],
    "lengths": [Workload("lengths", "lengths", ("anygpu",), Inference("minilm-any"))],
    "memory": [_memory(Inference("resnet50", 32)), _memory(Inference("bert", 32))],
    "scaling": [
        *_latency([Inference(model, 320) for model in THREE], "anygpu"),
        Workload("attention-scratch", "scratch", ("anygpu",)),
    ],
    "start": [
        Workload("warm-start", "warm_start", ("anygpu",), Inference("resnet50"), own_process=True),
        Workload("cold-start", "cold_start", ("anygpu",), Inference("resnet50")),
        Workload(
            "precompiled-start",
            "precompiled_start",
            ("anygpu",),
            Inference("resnet50"),
            own_process=True,
        ),
    ],
    "training": [
        _training(Training("train-resnet50", "ResNet", (32, 224))),
        _training(Training("train-gpt2", "GPT2", (8, 512))),
    ],
    "others": [
        *_latency(OTHERS, "anygpu", *PEERS),
        *_latency([Inference("whisper", precision="int8")], "anygpu"),
    ],
    "float32": _latency(
        [replace(x, precision="float32") for x in SIX], "anygpu", "cuda-graph", "tf32"
    ),
}
WORKLOADS = {workload.name: workload for group in GROUPS.values() for workload in group}
INFERENCES = {each.inference.name: each.inference for each in WORKLOADS.values() if each.inference}

# Every model in float16. The headline is their geometric mean.
WIDE = [
    workload.name
    for group in ("six", "decoding", "others", *FIELDS)
    for workload in GROUPS[group]
    if workload.inference and workload.inference.precision == "float16"
]


def _held_out() -> list[str]:
    """A third of the models. Those outside FIELDS have been tuned for, and cannot be among them."""
    models = {name: each.model for name in WIDE if (each := WORKLOADS[name].inference)}
    chosen = first_by_digest(ARCHITECTURES, math.ceil(len(set(models.values())) / 3))
    return [name for name, model in models.items() if model in chosen]


HELD_OUT = _held_out()
SETS = {"wide": WIDE, "held-out": HELD_OUT}


def select(names: list[str], *, held_out: bool = False) -> list[Workload]:
    """Return the workloads that are named, alone or by their group or set.

    Groups and `wide` bring their held-out members only with `held_out`.
    """
    groups = {name: [each.name for each in members] for name, members in GROUPS.items()} | SETS
    members = {member for name in names for member in groups.get(name, ())}
    if not held_out and "held-out" not in names:
        members -= set(HELD_OUT)
    return [workload for name, workload in WORKLOADS.items() if name in members or name in names]
