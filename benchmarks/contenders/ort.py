"""ONNX Runtime: with WebGPU, the portable peer; with anygpu's provider; and on the CPU."""

import json
import os
import tempfile
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnxruntime

from benchmarks.contenders import Contender, Model
from benchmarks.models import Inputs
from benchmarks.prepare import Files

CPU = "CPUExecutionProvider"


class Cpu(Contender):
    def describe(self) -> dict[str, Any]:
        return {"onnxruntime": onnxruntime.__version__}

    def load(self, files: Files, example: Inputs) -> Model:
        session = onnxruntime.InferenceSession(files.onnx, providers=[CPU])
        return Model(lambda inputs: session.run(None, inputs)[0])


class PlugIn(Contender):
    """A provider that ONNX Runtime loads."""

    def load(self, files: Files, example: Inputs) -> Model:
        nodes = self._profile(files.onnx, example)
        on_cpu = Counter(node["op_name"] for node in nodes if node["provider"] == CPU)
        if on_cpu.total() == len(nodes):
            raise RuntimeError("no node ran on the provider")
        note = f"unfair to it: the CPU ran {', '.join(on_cpu)}" if on_cpu else ""
        session = self._session(files.onnx, onnxruntime.SessionOptions())
        session.run(None, example)
        details = {"nodes": len(nodes), "cpu_nodes": on_cpu.total()}
        return Model(lambda inputs: session.run(None, inputs)[0], details, note)

    def _profile(self, model: Path, inputs: Inputs) -> list[dict[str, Any]]:
        """Say which provider ran each node. Profiling costs time, so this has its own session."""
        with tempfile.TemporaryDirectory() as folder:
            options = onnxruntime.SessionOptions()
            options.enable_profiling = True
            options.profile_file_prefix = str(Path(folder, "profile"))
            session = self._session(model, options)
            session.run(None, inputs)
            events = json.loads(Path(session.end_profiling()).read_text())
        return [event["args"] for event in events if event["name"].endswith("_kernel_time")]

    def _session(self, model: Path, options: Any) -> Any:
        raise NotImplementedError


class WebGpu(PlugIn):
    def __init__(self, device: str) -> None:
        import onnxruntime_ep_webgpu as plugin

        # Otherwise it offers no device where the system lists no GPU, as in some containers that
        # have one. It chooses its adapter later, whichever device is given.
        os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
        onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
        self.provider = plugin.get_ep_name()
        offered = [each for each in onnxruntime.get_ep_devices() if each.ep_name == self.provider]
        if not offered:
            raise RuntimeError("the WebGPU provider offers no device")
        self.devices = offered[:1]

    def describe(self) -> dict[str, Any]:
        return {"onnxruntime": onnxruntime.__version__, "webgpu": version("onnxruntime-ep-webgpu")}

    def _session(self, model: Path, options: Any) -> Any:
        # Without int64, the attention mask's Cast would run on the CPU.
        options.add_provider_for_devices(self.devices, {"enableInt64": "1"})
        return onnxruntime.InferenceSession(model, options, enable_fallback=False)


class AnyGpu(PlugIn):
    def __init__(self, device: str) -> None:
        import anygpu.ort

        anygpu.ort.register()
        self.providers = [("AnyGpuExecutionProvider", {"device": device})]

    def describe(self) -> dict[str, Any]:
        return {"onnxruntime": onnxruntime.__version__}

    def _session(self, model: Path, options: Any) -> Any:
        return onnxruntime.InferenceSession(model, options, self.providers, enable_fallback=False)
