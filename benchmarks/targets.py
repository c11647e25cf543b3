"""The project's targets for speed and memory. Each gives its figure, and whether that meets it."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from benchmarks.results import BEST_CUDA, CUDA, Figures, known
from benchmarks.workloads import GROUPS, HELD_OUT, INFERENCES, THREE, WIDE, WORKLOADS

Verdict = tuple[str, bool]

SIX = [workload.name for workload in GROUPS["six"]]
ON_WEBGPU = [name for name in WIDE if "webgpu" in WORKLOADS[name].contenders]


def _listed(values: dict[str, float], style: str = ".2f") -> str:
    return ", ".join(f"{name} {value:{style}}" for name, value in values.items())


def _absent(figures: Figures, workloads: Iterable[str]) -> str:
    """Best CUDA may be faster than it seems if one of its forms did not run."""
    absent = {
        contender
        for name in workloads
        for contender in WORKLOADS[name].contenders
        if contender in CUDA and known(figures.time, name, contender) is None
    }
    return f" (CUDA without {', '.join(sorted(absent))})" if absent else ""


def _against_cuda(names: list[str], most: float, highest: float, figures: Figures) -> Verdict:
    ratios = {name: figures.ratio(name, "anygpu", BEST_CUDA) for name in names}
    mean, worst = statistics.geometric_mean(ratios.values()), max(ratios, key=ratios.__getitem__)
    figure = f"{mean:.2f}; highest {ratios[worst]:.2f}, {worst}{_absent(figures, names)}"
    return figure, mean <= most and ratios[worst] <= highest


def _batch_one(figures: Figures) -> Verdict:
    ratios = {name: figures.ratio(name, "anygpu", BEST_CUDA) for name in ("bert-1", "minilm-1")}
    return _listed(ratios) + _absent(figures, ratios), max(ratios.values()) <= 0.8


def _against_webgpu(names: list[str], contender: str, least: float, figures: Figures) -> Verdict:
    ratios = [figures.ratio(name, "webgpu", contender) for name in names]
    return f"{min(ratios):.1f}× to {max(ratios):.1f}×", min(ratios) >= least


def _provider(figures: Figures) -> Verdict:
    extra = {name: figures.time(name, "provider") - figures.time(name) for name in SIX}
    allowed = all(ms <= max(0.1, figures.time(name) / 10) for name, ms in extra.items())
    return _listed(extra, "+.3f") + " ms", allowed


def _matmul(workload: str, figures: Figures) -> Verdict:
    ours, cublas = (figures.detail(workload, "tflops", name) for name in ("anygpu", "eager"))
    return f"{ours / cublas:.2f}: {ours:.0f} against {cublas:.0f} TFLOP/s", ours >= 0.7 * cublas


def _bandwidth(figures: Figures) -> Verdict:
    copy, *kernels = GROUPS["bandwidth"]
    ours = figures.detail(copy.name, "gb_per_s")
    best = max(ours, known(figures.detail, copy.name, "gb_per_s", "eager") or 0)
    shares = {each.name: figures.detail(each.name, "gb_per_s") / best for each in kernels}
    figure = f"{_listed(shares)} of {best:,.0f} GB/s{_absent(figures, [copy.name])}"
    return figure, min(shares.values()) >= 0.8


def _decoding(figures: Figures) -> Verdict:
    ours, peer = figures.time("smollm2"), figures.time("smollm2", BEST_CUDA)
    return f"{ours:.2f} against {peer:.2f} ms{_absent(figures, ['smollm2'])}", ours <= peer


def _int4(figures: Figures) -> Verdict:
    int4, float16 = figures.time("smollm2-int4"), figures.time("smollm2")
    return f"{int4:.2f} against {float16:.2f} ms", int4 <= float16


def _int8(figures: Figures) -> Verdict:
    ratios = {
        name: figures.time(name) / figures.time(replace(each, precision="float16").name)
        for name, each in INFERENCES.items()
        if each.int8
    }
    return _listed(ratios), max(ratios.values()) <= 1


def _lengths(figures: Figures) -> Verdict:
    new, repeated = figures.time("lengths"), figures.detail("lengths", "repeated_ms")
    return f"{new:.2f} against {repeated:.2f} ms", new - repeated <= 3


def _start(workload: str, most: float, figures: Figures) -> Verdict:
    seconds = figures.time(workload) / 1e3
    return f"{seconds:.2f} s", seconds <= most


def _precompiled_start(figures: Figures) -> Verdict:
    ours, without = (figures.time(f"{name}-start") / 1e3 for name in ("precompiled", "cold"))
    return f"{ours:.2f} against {without:.2f} s", ours <= without / 2


def _memory(workload: str, figures: Figures) -> Verdict:
    ours, peak = (figures.detail(workload, "bytes", name) / 2**20 for name in ("anygpu", "eager"))
    reserved = figures.detail(workload, "reserved_bytes", "eager") / 2**20
    return f"{ours:.0f} against {peak:.0f} MiB ({reserved:.0f} reserved)", ours <= peak


def _batches(figures: Figures) -> Verdict:
    growth = {name: figures.time(f"{name}-320") / figures.time(f"{name}-32") for name in THREE}
    return _listed(growth, ".1f"), max(growth.values()) <= 10


def _scratch(figures: Figures) -> Verdict:
    short, long = figures.detail("attention-scratch", "lengths")
    less, more = figures.detail("attention-scratch", "scratch_bytes")
    figure = f"{less / 2**20:.1f} MiB at {short:,}, {more / 2**20:.1f} MiB at {long:,}"
    return figure, more * short <= less * long


def _dispatches(figures: Figures) -> Verdict:
    most = max(figures.detail(name, "dispatches") for name in ("minilm-1", "minilm-32"))
    return str(most), most <= 50


def _training(contender: str, most: float, figures: Figures) -> Verdict:
    ratios = {x.name: figures.ratio(x.name, contender, "eager") for x in GROUPS["training"]}
    return _listed(ratios), max(ratios.values()) <= most


TARGETS: list[tuple[str, str, Callable[[Figures], Verdict]]] = [
    (
        "The six, time over best CUDA",
        "Geometric mean ≤ 1.0, none above 1.4",
        partial(_against_cuda, SIX, 1, 1.4),
    ),
    ("BERT-base and MiniLM at batch 1, time over best CUDA", "≤ 0.8", _batch_one),
    ("The six against WebGPU", "≥ 5× as fast", partial(_against_webgpu, SIX, "anygpu", 5)),
    (
        "The six against WebGPU, with `metacommands=False`",
        "≥ 1.5× as fast",
        partial(_against_webgpu, SIX, "portable", 1.5),
    ),
    ("float16 4096³ matmul", "≥ 0.7 of cuBLAS", partial(_matmul, "matmul")),
    ("bfloat16 4096³ matmul", "≥ 0.7 of cuBLAS", partial(_matmul, "matmul-bfloat16")),
    ("Element-wise, norm and softmax kernels", "≥ 0.8 of the copy bandwidth", _bandwidth),
    ("SmolLM2-135M, a token at 512 of context", "≤ PyTorch with CUDA graphs", _decoding),
    ("SmolLM2-135M in int4", "≤ float16", _int4),
    ("MiniLM with a new length on every call", "≤ 3 ms over a repeated length", _lengths),
    ("ResNet-50, start to first result, warm cache", "≤ 0.6 s", partial(_start, "warm-start", 0.6)),
    ("ResNet-50, start to first result, empty cache", "≤ 3 s", partial(_start, "cold-start", 3)),
    ("The same with precompiled shaders", "≤ half of that", _precompiled_start),
    ("Memory, ResNet-50 at batch 32", "≤ PyTorch's peak", partial(_memory, "resnet50-32-memory")),
    ("Memory, BERT-base at batch 32", "≤ PyTorch's peak", partial(_memory, "bert-32-memory")),
    ("Time at batch 320 over time at batch 32", "≤ 10", _batches),
    ("Attention's scratch memory", "Linear in the length", _scratch),
    ("MiniLM's dispatches", "≤ 50", _dispatches),
    ("The six through ONNX Runtime", "≤ 0.1 ms or 10% over `Session`", _provider),
    ("A compiled training step, over CUDA eager", "≤ 2", partial(_training, "torch-compiled", 2)),
    ("An eager training step, over CUDA eager", "≤ 4", partial(_training, "torch-eager", 4)),
    (
        "All models in float16, time over best CUDA",
        "Geometric mean ≤ 0.9, none above 1.6",
        partial(_against_cuda, WIDE, 0.9, 1.6),
    ),
    (
        "The held-out models, time over best CUDA",
        "Geometric mean ≤ 1.0, none above 1.6",
        partial(_against_cuda, HELD_OUT, 1, 1.6),
    ),
    ("All models against WebGPU", "≥ 5× as fast", partial(_against_webgpu, ON_WEBGPU, "anygpu", 5)),
    ("int8 models, time over float16", "≤ 1", _int8),
]
