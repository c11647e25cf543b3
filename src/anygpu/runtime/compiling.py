"""Programs for our own use, such as tests of a device, which must not wait for its verdicts."""

from collections.abc import Callable, Mapping

from anygpu.compiler.options import Options
from anygpu.compiler.vetting import Target
from anygpu.ir.graph import Graph, Value
from anygpu.kernels.registry import Implementation
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.queue import Queue


def compiled(
    queue: Queue,
    graph: Graph,
    outputs: Mapping[str, Value],
    options: Options,
    trusts: Callable[[Implementation], bool] = lambda _: False,
    aliases: Mapping[str, str] | None = None,
) -> GpuProgram:
    from anygpu.compiler.compilation import Compilation

    target = Target(queue.backend, queue.vetting, trusts)
    return GpuProgram.of(queue, Compilation(target, graph, outputs, aliases or {}, options))
