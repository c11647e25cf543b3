"""How the time and memory to compile and first run a graph grow with its nodes.

    python -m benchmarks.scaling [FAMILY ...] [--nodes 1000 3000 10000] [--fixed]

Each figure comes from a new process with an empty cache, which has first run a small graph of the
same family, and so has loaded the shader compiler.
"""

import argparse
import contextlib
import ctypes
import gc
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

import anygpu
from anygpu import ops
from benchmarks import large_graphs
from benchmarks.isolation import Failure, Worker
from benchmarks.large_graphs import ROWS, WIDTH

_WARM_UP_NODES = 100
_NODES_PER_LAYER = 10
_RESET_PEAK = "5"  # to /proc/self/clear_refs


def training_step(device: anygpu.Device, nodes: int, symbolic: bool) -> None:
    """Through the low-level API: every layer's weights are an input, and are updated in place."""
    graph, names = anygpu.Graph(), [f"w{i}" for i in range(nodes // _NODES_PER_LAYER)]
    activations = [graph.input("x", ("rows" if symbolic else ROWS, WIDTH))]
    for name in names:
        activations.append(ops.tanh(activations[-1] @ graph.input(name, (WIDTH, WIDTH))))
    gradient, updated = activations[-1], {}
    for name in reversed(names):
        y, weights = activations.pop(), graph.inputs[name]
        gradient = gradient * (1 - y * y)
        updated[name] = weights - ops.transpose(activations[-1]) @ gradient / 100
        gradient = gradient @ ops.transpose(weights)

    program = device.compile(graph, updated, aliases={name: name for name in names})
    tensors = {name: device.tensor(np.eye(WIDTH, dtype=np.float32)) for name in names}
    commands = device.commands()
    commands.dispatch(program, {"x": device.tensor(np.ones((ROWS, WIDTH), np.float32)), **tensors})
    device.queue.submit(commands).wait()


FAMILIES = [*large_graphs.FAMILIES, training_step.__name__]


def first_run(device: anygpu.Device, family: str, nodes: int, symbolic: bool) -> Callable[[], None]:
    """A function that does all the work to be measured. Making the model's file is none of it."""
    if family == training_step.__name__:
        return lambda: training_step(device, nodes, symbolic)
    model, feeds = large_graphs.build(family, nodes, symbolic)
    file = model.SerializeToString()

    def run() -> None:
        with warnings.catch_warnings(action="ignore", category=anygpu.FallbackWarning):
            anygpu.Session(file, device).run(feeds)

    return run


def _peak_bytes() -> int:
    import resource  # which Windows lacks

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _forget_freed_memory() -> None:
    """Or what the warm-up freed, and its peak, hide tens of megabytes. Only Linux can do this."""
    gc.collect()
    if sys.platform == "linux":
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # which musl lacks
            trim(0)
        with contextlib.suppress(OSError):  # some sandboxes have no such file
            Path("/proc/self/clear_refs").write_text(_RESET_PEAK)


def measure(cache: str, spec: str, family: str, nodes: int, symbolic: bool) -> tuple[float, int]:
    """Seconds of CPU time in all threads, and the bytes by which peak resident memory rose."""
    os.environ["ANYGPU_CACHE_DIR"] = cache
    device = anygpu.Device(spec)
    first_run(device, family, _WARM_UP_NODES, symbolic)()
    run = first_run(device, family, nodes, symbolic)
    _forget_freed_memory()
    start, before = time.process_time(), _peak_bytes()
    run()
    return time.process_time() - start, _peak_bytes() - before


def _cell(spec: str, family: str, nodes: int, symbolic: bool) -> str:
    worker = Worker(torch=False)
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            seconds, size = worker.call(measure, cache, spec, family, nodes, symbolic, timeout=None)
        return f"{seconds:.1f} s, {size / 1e6:.0f} MB"
    except Failure as failure:
        return str(failure)
    finally:
        worker.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help=f"among {', '.join(FAMILIES)}")
    parser.add_argument("--nodes", nargs="+", type=int, default=[1000, 3000, 10000])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--fixed", action="store_true", help="fix the rows, which are symbolic")
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"there is no family {min(unknown)!r}")

    print("| Family |", " | ".join(f"{nodes:,} nodes" for nodes in options.nodes), "|")
    print("|---" * (len(options.nodes) + 1) + "|")
    for family in options.families or FAMILIES:
        cells = [_cell(options.device, family, n, not options.fixed) for n in options.nodes]
        print(f"| `{family}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
