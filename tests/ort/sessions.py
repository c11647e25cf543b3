"""Sessions of stock ONNX Runtime, with the provider."""

import json
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime

import anygpu.ort

OURS, CPU = "AnyGpuExecutionProvider", "CPUExecutionProvider"
RELEASE = tuple(map(int, onnxruntime.__version__.split(".")[:2]))


def model(graph, opset=18):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 3]>'
    return onnx.parser.parse_model(f"{header} {graph}").SerializeToString()


def session(source, profile=None, settings=None, **options):
    """`profile` is a folder for ONNX Runtime's profile."""
    anygpu.ort.register()
    settings = settings or onnxruntime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    if profile is not None:
        settings.enable_profiling, settings.profile_file_prefix = True, str(profile / "profile")
    providers = [(OURS, {"device": "vulkan", **options}), CPU]
    return onnxruntime.InferenceSession(source, settings, providers, enable_fallback=False)


def profiled(finished):
    """How many groups our provider ran, and the operators that the CPU ran."""
    events = json.loads(Path(finished.end_profiling()).read_text(encoding="utf-8"))
    nodes = [event["args"] for event in events if "provider" in event.get("args", {})]
    nodes = [node for node in nodes if not node["op_name"].startswith("Memcpy")]
    on_cpu = Counter(node["op_name"] for node in nodes if node["provider"] == CPU)
    return sum(node["provider"] == OURS for node in nodes), dict(on_cpu)
