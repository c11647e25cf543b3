"""anygpu, through its public names."""

from importlib.metadata import PackageNotFoundError, version
from typing import Any

import anygpu
from benchmarks.contenders import Contender, Kernel, Model
from benchmarks.models import Array, Inputs
from benchmarks.prepare import Files

OPERATIONS = {"matmul": anygpu.ops.matmul}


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
        session = anygpu.Session(
            files.onnx, self.device, fallback=False, metacommands=self.metacommands
        )
        session.run(example)
        dispatches = session.report().dispatches
        details = {
            "dispatches": len(dispatches),
            "metacommands": sum(dispatch.metacommand for dispatch in dispatches),
        }
        return Model(lambda inputs: session.run(inputs)["output"], details)

    def kernel(self, operation: str, operands: list[Array]) -> Kernel:
        graph = anygpu.Graph()
        tensors = {f"x{number}": self.device.tensor(x) for number, x in enumerate(operands)}
        values = [graph.input(name, x.shape, x.dtype) for name, x in tensors.items()]
        program = self.device.compile(graph, {"y": OPERATIONS[operation](*values)})
        return Kernel(program(**tensors)["y"], lambda repeats: program.time(tensors, repeats))


class Portable(AnyGpu):
    metacommands = False


def _version() -> str:
    try:
        return version("anygpu")
    except PackageNotFoundError:
        return "not installed"
