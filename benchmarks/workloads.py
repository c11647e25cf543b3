"""What is measured, and who takes part. The most important comes first, and is timed first."""

from dataclasses import dataclass, replace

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

GROUPS = {
    "six": _latency(
        SIX,
        *("anygpu", "portable", "slangpy-vulkan", "cuda", "provider"),
        *("webgpu", "eager", "cuda-graph", "compile"),
    ),
    "matmul": [Workload("matmul", "matmul", ("anygpu", "eager"), shape=(4096, 4096))],
    "decoding": [
        Workload("smollm2", "decoding", ("anygpu", "cuda-graph", "compile"), Inference("smollm2")),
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
        *_latency(OTHERS, "anygpu", "webgpu", "cuda-graph", "compile"),
        *_latency([Inference("whisper", precision="int8")], "anygpu"),
    ],
    "float32": _latency([replace(x, precision="float32") for x in SIX], "anygpu", "cuda-graph"),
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
