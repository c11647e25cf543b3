"""The command line on a machine with a fault: `PLANT=name python planted.py qualify ...`.

Workers import the main module again, so the fault is planted in each of them.
"""

import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import anygpu
from anygpu import ops
from anygpu.backends.vulkan.backend import VulkanBackend
from anygpu.cli import main
from anygpu.module import file
from anygpu.runtime.device import device
from anygpu.session import session
from anygpu.session.session import Session

# Right for up to 8 terms, so it passes the test on its sample, and then it drops the last.
PRODUCT = anygpu.Kernel("""
    StructuredBuffer<float> a;
    StructuredBuffer<float> b;
    RWStructuredBuffer<float> y;
    cbuffer Sizes { uint m; uint n; uint k; };

    [numthreads(64, 1, 1)]
    void product(uint id : SV_DispatchThreadID)
    {
        if (id >= m * n) return;
        float sum = 0;
        for (uint i = 0; i < (k > 8 ? k - 1 : k); i++) sum += a[id / n * k + i] * b[i * n + id % n];
        y[id] = sum;
    }
""")

# Likewise right for up to 8 columns.
NORM = anygpu.Kernel("""
    StructuredBuffer<float> x;
    RWStructuredBuffer<float> y;
    cbuffer Sizes { uint m; uint n; float epsilon; };

    [numthreads(64, 1, 1)]
    void norm(uint id : SV_DispatchThreadID)
    {
        if (id >= m) return;
        float mean = 0, squares = 0;
        for (uint i = 0; i < n; i++) mean += x[id * n + i] / n;
        for (uint i = 0; i < n; i++) squares += (x[id * n + i] - mean) * (x[id * n + i] - mean);
        float scale = rsqrt(squares / (n > 8 ? n - 1 : n) + epsilon);
        for (uint i = 0; i < n; i++) y[id * n + i] = (x[id * n + i] - mean) * scale;
    }
""")


def short_product(a, b):
    (m, k), n = a.shape, b.shape[1]
    sizes = {"m": m, "n": n, "k": k}
    return PRODUCT(a, b, outputs=[((m, n), a.dtype)], groups=[m * n // 64 + 1], parameters=sizes)[0]


def biased_norm(x, *, axes, epsilon, center):
    sizes = {"m": x.shape[0], "n": x.shape[1], "epsilon": epsilon}
    return NORM(x, outputs=[(x.shape, x.dtype)], groups=[1], parameters=sizes)[0]


def metacommands():
    faulty = [
        anygpu.Metacommand(
            ops.matmul,
            short_product,
            when=lambda capabilities, a, b: a.rank == 2,
            sample=lambda graph: ops.matmul(graph.input("a", (5, 8)), graph.input("b", (8, 7))),
        ),
        anygpu.Metacommand(
            ops.normalize,
            biased_norm,
            when=lambda capabilities, x, **attributes: x.rank == 2,
            sample=lambda graph: ops.layer_norm(graph.input("x", (5, 8))),
        ),
    ]
    options_of = device.options_of
    device.options_of = session.options_of = lambda precision, wanted, prefer=None: options_of(
        precision, wanted and faulty, prefer
    )


def crash(*_):
    print(f"fault in {Path.home() / 'my drivers' / 'libbad.so'}", flush=True)
    os.abort()


def crash_in_a_run():
    VulkanBackend.submit = crash


def hang_in_a_run():
    VulkanBackend.submit = lambda *_: time.sleep(3600)


def hang_in_listing():
    anygpu.devices = lambda: time.sleep(3600)


def one_driver_crashes_in_listing():
    devices = anygpu.devices
    anygpu.devices = lambda: crash() if "bad.json" in os.environ["VK_DRIVER_FILES"] else devices()


def stale_results():
    run, first = Session.run, {}

    def stale(session, feeds):
        outputs = run(session, feeds)
        return outputs if session.device.info.id == "cpu" else first.setdefault(session, outputs)

    Session.run = stale


def no_onnxruntime():
    sys.modules["onnxruntime"] = None


def gpu_providers():
    """A DirectML that leaves Erf to the CPU, and a CUDA whose libraries are missing."""
    import onnxruntime

    directml, cpu = "DmlExecutionProvider", "CPUExecutionProvider"

    class Standin(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers):
            super().__init__(model, options, [cpu])
            self.loaded = [x[0] for x in providers if x[0] == directml] + [cpu]
            if providers[0][0] == "CUDAExecutionProvider":
                print("Failed to load library /opt/cuda/libcublas.so", flush=True)

        def get_providers(self):
            return self.loaded

        def end_profiling(self):
            path = Path(super().end_profiling())
            events = json.loads(path.read_text())
            for event in events:
                if event.get("cat") == "Node" and event["args"]["op_name"] != "Erf":
                    event["args"]["provider"] = directml
            path.write_text(json.dumps(events))
            return str(path)

    onnxruntime.InferenceSession = Standin
    onnxruntime.preload_dlls = lambda: None
    onnxruntime.get_available_providers = lambda: [directml, "CUDAExecutionProvider", cpu]


for fault in os.environ.get("PLANT", "").split():
    file.FOLDER += f" with {fault}"  # modules with a planted fault, and sound ones, must not mix
    globals()[fault]()

if __name__ == "__main__":
    # Importing anew in each worker is most of a test's time. The crash keeps to the real way.
    if sys.platform == "linux" and os.environ.get("PLANT") != "crash_in_a_run":
        forking = multiprocessing.get_context("forkserver")
        forking.set_forkserver_preload(["anygpu.cli", "anygpu.qualify.machine"])
        multiprocessing.get_context = lambda method: forking
    main()
