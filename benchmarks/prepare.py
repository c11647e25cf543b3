"""Keeps each workload's ONNX file, inputs and float32 references in a folder."""

import hashlib
import io
import os
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np

from benchmarks.isolation import Worker
from benchmarks.models import Array, Inference, Inputs
from benchmarks.workloads import INFERENCES

ROLES = ("timed", "unseen")


@dataclass(frozen=True)
class Sample:
    inputs: Inputs
    reference: Array


@dataclass(frozen=True)
class Files:
    inference: Inference
    folder: Path

    @property
    def onnx(self) -> Path:
        return self._path("onnx")

    @property
    def references(self) -> Path:
        return self._path("npz")

    def samples(self) -> list[Sample]:
        """Return the sample to time, and one that a contender sees only afterwards."""
        arrays: dict[str, Inputs] = {role: {} for role in ROLES}
        with np.load(self.references) as archive:
            for key, array in archive.items():
                role, name = key.split(".", 1)
                arrays[role][name] = array
        return [Sample(reference=each.pop("reference"), inputs=each) for each in arrays.values()]

    def save_samples(self, samples: list[Sample]) -> None:
        arrays = {
            f"{role}.{name}": array
            for role, sample in zip(ROLES, samples, strict=True)
            for name, array in {**sample.inputs, "reference": sample.reference}.items()
        }
        archive = io.BytesIO()
        np.savez(archive, allow_pickle=False, **arrays)
        write_whole(self.references, archive.getvalue())

    def save_onnx(self, model: bytes) -> None:
        write_whole(self.onnx, model)

    def _path(self, suffix: str) -> Path:
        return self.folder / f"{self.inference.name}.{_digest()}.{suffix}"


def model_and_inputs(workload: str, folder: str | Path) -> tuple[Path, Inputs]:
    """Return a workload's ONNX file, exported into `folder` if need be, and inputs for it."""
    files = Files(INFERENCES[workload], Path(folder))
    if not files.onnx.exists():
        import_module("benchmarks.export").write([files])
    return files.onnx, files.inference.example()


def start(
    pool: Executor, *, onnx: Iterable[Files], references: Iterable[Files]
) -> dict[Path, Future[None]]:
    """Start making those files that do not exist, with a process for each export or model."""
    jobs: dict[tuple[str, str, str | None], dict[Path, Files]] = defaultdict(dict)
    for files in onnx:
        if not files.onnx.exists():
            jobs["export", files.inference.model, files.inference.precision][files.onnx] = files
    for files in references:
        if not files.references.exists():
            inference = files.inference
            jobs["references", inference.model, inference.quantisation][files.references] = files

    futures = {}
    for (module, *_), wanted in jobs.items():
        futures |= dict.fromkeys(wanted, pool.submit(_isolated, module, list(wanted.values())))
    return futures


def _isolated(module: str, wanted: list[Files]) -> None:
    worker = Worker(torch=True)
    try:
        worker.call(_write, module, wanted, timeout=None)
    finally:
        worker.close()


def _write(module: str, wanted: list[Files]) -> None:
    # The other cores have jobs of their own.
    import_module("torch").set_num_threads(1)
    import_module(f"benchmarks.{module}").write(wanted)


@cache
def _digest() -> str:
    """Files are named after the code that makes them, so that editing it retires the old ones."""
    names = ["architectures.py", "models.py", "networks/*.py"]
    names += ["export.py", "quantise.py", "references.py"]
    paths = sorted(x for name in names for x in Path(__file__).parent.glob(name))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:8]


def write_whole(path: Path, data: bytes) -> None:
    """An interrupted run must not leave half a file for the next to reuse."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{path.name}.{os.getpid()}")
    unfinished.write_bytes(data)
    unfinished.replace(path)
