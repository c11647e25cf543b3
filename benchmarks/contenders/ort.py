"""ONNX Runtime: with WebGPU, the portable peer; with anygpu's provider; and on the CPU."""

import json
import os
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime import OrtValue

from benchmarks.contenders import Contender, Model
from benchmarks.models import TOLERANCE, Array, Inputs, relative_error
from benchmarks.prepare import Files

CPU = "CPUExecutionProvider"
RUNS_TO_CAPTURE = 3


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

    def load(self, files: Files, example: Inputs) -> Model:
        """Replay a captured graph, if every node is on the GPU and the replay is right."""
        plain = super().load(files, example)
        if plain.details["cpu_nodes"]:
            return plain
        other = files.inference.draw(np.random.default_rng(1))
        expected = plain.run(other)
        replay = self._captured(files.onnx, example, expected)
        for _ in range(RUNS_TO_CAPTURE):
            replay(example)
        # For some models, it goes on giving the result for the inputs that it was captured with.
        if relative_error(replay(other), expected) < TOLERANCE:
            return replace(plain, run=replay)
        return replace(plain, note="without graph capture, whose replays are wrong")

    def _captured(self, model: Path, example: Inputs, output: Array) -> Callable[[Inputs], Array]:
        """Its inputs and its output stay in place on the device."""
        session = self._session(model, onnxruntime.SessionOptions(), capture=True)
        memory = self.devices[0].memory_info(onnxruntime.OrtDeviceMemoryType.DEFAULT)
        *resident, result = (
            OrtValue.ortvalue_from_shape_and_type(x.shape, x.dtype.type, memory_info=memory)
            for x in (*example.values(), output)
        )
        binding = session.io_binding()
        for name, value in zip(example, resident, strict=True):
            binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output("output", result)

        def run(inputs: Inputs) -> Array:
            given = [OrtValue.ortvalue_from_numpy(inputs[name]) for name in example]
            onnxruntime.copy_tensors(given, resident)
            session.run_with_iobinding(binding)
            array = np.empty_like(output)
            onnxruntime.copy_tensors([result], [OrtValue.ortvalue_from_numpy(array)])
            return array

        return run

    def _session(self, model: Path, options: Any, *, capture: bool = False) -> Any:
        # Without int64, the attention mask's Cast would run on the CPU.
        settings = {"enableInt64": "1", "enableGraphCapture": str(int(capture))}
        options.add_provider_for_devices(self.devices, settings)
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
