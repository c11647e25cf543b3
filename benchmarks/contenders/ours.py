"""anygpu, through its public names."""

from importlib.metadata import PackageNotFoundError, version
from typing import Any

import anygpu
from benchmarks.contenders import Contender, Model, Product
from benchmarks.prepare import Files
from benchmarks.workloads import Array, Inputs


class AnyGpu(Contender):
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
        session = anygpu.Session(files.onnx, device=self.device, fallback=False)
        session.run(example)
        dispatches = session.report().dispatches
        details = {
            "dispatches": len(dispatches),
            "metacommands": sum(dispatch.metacommand for dispatch in dispatches),
        }
        return Model(lambda inputs: session.run(inputs)["output"], details)

    def matmul(self, a: Array, b: Array) -> Product:
        graph = anygpu.Graph()
        left, right = graph.input("a", a.shape, "float16"), graph.input("b", b.shape, "float16")
        program = self.device.compile(graph, {"c": anygpu.ops.matmul(left, right)})
        operands = {"a": self.device.tensor(a), "b": self.device.tensor(b)}
        result = program(**operands)["c"]
        return Product(result, lambda repeats: float(program.time(operands, repeats=repeats)))


def _version() -> str:
    try:
        return version("anygpu")
    except PackageNotFoundError:
        return "not installed"
