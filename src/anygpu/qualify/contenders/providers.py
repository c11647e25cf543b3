"""Runs a model on one of ONNX Runtime's providers, and finds what that left to the CPU."""

import importlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anygpu.qualify.isolation import Failure
from anygpu.qualify.report.schema import FallbackNode

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TENSORRT, _DIRECTML = "TensorrtExecutionProvider", "DmlExecutionProvider"
_LOG_ERRORS = 3
_KERNEL_EVENT = "_kernel_time"
_LONGEST_SHAPE = 8


@dataclass(frozen=True)
class ProviderInfo:
    title: str
    names: tuple[str, ...]  # itself, and those that take what it cannot
    vendor: str = ""

    @property
    def on_gpu(self) -> bool:
        return self.names[0] != _CPU


PROVIDERS = {
    "ort-cpu": ProviderInfo("ONNX Runtime's CPU provider", (_CPU,)),
    "ort-directml": ProviderInfo("ONNX Runtime's DirectML provider", (_DIRECTML, _CPU)),
    "ort-cuda": ProviderInfo("ONNX Runtime's CUDA provider", (_CUDA, _CPU), "NVIDIA"),
    "ort-tensorrt": ProviderInfo(
        "ONNX Runtime's TensorRT provider", (_TENSORRT, _CUDA, _CPU), "NVIDIA"
    ),
}


def _reason(arguments: dict[str, Any]) -> str:
    outputs = [item for x in arguments.get("output_type_shape", ()) for item in x.items()]
    if outputs and all(k == "int64" and math.prod(x) <= _LONGEST_SHAPE for k, x in outputs):
        return "it computes sizes, which ONNX Runtime keeps on the CPU"
    types = dict.fromkeys(kind for x in arguments.get("input_type_shape", ()) for kind in x)
    return "the provider did not take this operator" + f" on {', '.join(types)}" * bool(types)


class ProviderRunner:
    def __init__(self, key: str, path: Path, fp16: bool, profile: Path | None = None) -> None:
        runtime = importlib.import_module("onnxruntime")
        self._provider = provider = PROVIDERS[key]
        options = runtime.SessionOptions()
        options.log_severity_level = _LOG_ERRORS
        if profile is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        if _DIRECTML in provider.names:
            options.enable_mem_pattern = False  # which it does not support
        if provider.on_gpu and _CUDA in provider.names and hasattr(runtime, "preload_dlls"):
            runtime.preload_dlls()  # finds the CUDA that pip installed
        settings = {_CUDA: {"use_tf32": "0"}, _TENSORRT: {"trt_fp16_enable": str(fp16)}}
        available = runtime.get_available_providers()
        wanted = [(x, settings.get(x, {})) for x in provider.names if x in available]
        self._session = runtime.InferenceSession(str(path), options, wanted)
        if provider.names[0] not in self._session.get_providers():
            raise Failure("unavailable", "the provider is installed, but did not load")
        self._session.disable_fallback()  # or a failed run would be repeated on the CPU
        self._outputs = [x.name for x in self._session.get_outputs()]

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._outputs, self._session.run(self._outputs, feeds), strict=True))

    def profiled_fallbacks(self) -> list[FallbackNode]:
        events = json.loads(Path(self._session.end_profiling()).read_text("utf-8", "replace"))
        nodes = {
            event["name"].removesuffix(_KERNEL_EVENT): event["args"]
            for event in events
            if event.get("cat") == "Node" and event["name"].endswith(_KERNEL_EVENT)
        }
        return [
            FallbackNode(name, x.get("op_name", ""), _reason(x))
            for name, x in nodes.items()
            if x.get("provider") == _CPU
        ]
