"""anygpu."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np

import anygpu
from anygpu import ops
from anygpu.backends.profiles import PROFILES, covers
from benchmarks.contenders import Contender, Kernel, Model
from benchmarks.models import MODELS, Array, Inputs
from benchmarks.prepare import Files

OPERATIONS: dict[str, Callable[..., Any]] = {
    "matmul": ops.matmul,
    "copy": lambda x: x,
    "add": lambda a, b: a + b,
    "layer-norm": ops.layer_norm,
    "softmax": ops.softmax,
}
# anygpu's cache of shaders, and those of NVIDIA's and Mesa's drivers.
CACHES = ("ANYGPU_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR")
START_TIMEOUT_SECONDS = 120


class AnyGpu(Contender):
    metacommands = True

    def __init__(self, device: str) -> None:
        self.device = anygpu.Device(device)

    def describe(self) -> dict[str, Any]:
        info = self.device.info
        return {
            "anygpu": _version(),
            "device": str(info.name),
            "driver": str(info.driver),
            "api": str(info.api),
        }

    def load(self, files: Files, example: Inputs) -> Model:
        session = self._session(files)
        session.run(example)
        return Model(lambda inputs: session.run(inputs)["output"], _counts(session))

    def decoder(self, files: Files, examples: list[Inputs]) -> Model:
        session, state = self._session(files), anygpu.State(files.inference.sizes.carried)
        for example in examples:
            session.run(example, state=state)
        return Model(lambda inputs: session.run(inputs, state=state)["output"], _counts(session))

    def _session(self, files: Files) -> anygpu.Session:
        metacommands = self.metacommands
        return anygpu.Session(files.onnx, self.device, fallback=False, metacommands=metacommands)

    def kernel(self, operation: str, operands: list[Array]) -> Kernel:
        graph = anygpu.Graph()
        tensors = {f"x{number}": self.device.tensor(x) for number, x in enumerate(operands)}
        values = [graph.input(name, x.shape, x.dtype) for name, x in tensors.items()]
        program = self.device.compile(graph, {"y": OPERATIONS[operation](*values)})
        return Kernel(program(**tensors)["y"], lambda repeats: program.time(tensors, repeats))

    def memory(self, files: Files, inputs: Inputs) -> tuple[Array, dict[str, int]]:
        if self.device._queue is None:
            raise RuntimeError("the CPU has no device memory")
        model = self.load(files, inputs)
        # All that is held from the driver: blocks with their gaps, and those for transfers too.
        return model.run(inputs), {"bytes": self.device._queue.backend.allocated()}

    def attention_scratch(self, length: int) -> int:
        """Attention is spelled out here as exporters write it, with its whole matrix of scores."""
        sizes, graph = MODELS["bert"], anygpu.Graph()
        depth = sizes.width // sizes.heads
        x = graph.input("x", (1, sizes.heads, "length", depth), "float16")
        weights = np.random.default_rng(0).standard_normal((4, depth, depth)).astype(np.float16)
        query, key, value = (x @ graph.constant(each) for each in weights[:3])
        scores = query @ ops.transpose(key, (0, 1, 3, 2)) * depth**-0.5
        y = ops.softmax(scores) @ value @ graph.constant(weights[3])
        program = self.device.compile(graph, {"y": y})
        return program.scratch_size({"x": (1, sizes.heads, length, depth)})

    def precompile(self, files: Files, shaders: Path) -> None:
        """Only this device's profile, since it would read no other."""
        own = self.device.capabilities
        assert own is not None
        profile = next(name for name, each in PROFILES.items() if covers(own, each))
        options = ["--profile", profile, "--precision", "model", "--no-pictures"]
        command = [sys.executable, "-m", "anygpu", "precompile", f"{files.onnx}", *options]
        subprocess.run([*command, "-o", shaders], check=True, stdout=subprocess.DEVNULL)

    def first_result(
        self, files: Files, inputs: Inputs, caches: Path, shaders: Path | None = None
    ) -> tuple[float, Array]:
        variables = dict.fromkeys(CACHES, str(caches)) | {"ANYGPU_SHADERS": str(shaders or "")}
        script = Path(__file__).with_name("first_result.py")
        with tempfile.TemporaryDirectory() as folder:
            given, output = Path(folder, "inputs.npz"), Path(folder, "output.npy")
            np.savez(given, allow_pickle=False, **inputs)
            start = time.time()
            end = subprocess.check_output(
                [sys.executable, script, files.onnx, self.device.info.id, given, output],
                env=os.environ | variables,
                timeout=START_TIMEOUT_SECONDS,
            )
            return float(end.split()[-1]) - start, np.load(output)


class Portable(AnyGpu):
    metacommands = False


def _counts(session: anygpu.Session) -> dict[str, Any]:
    dispatches = session.report().dispatches
    return {"dispatches": len(dispatches), "metacommands": sum(x.metacommand for x in dispatches)}


def _version() -> str:
    try:
        return version("anygpu")
    except PackageNotFoundError:
        return "not installed"
