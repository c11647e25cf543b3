"""Keeps each workload's ONNX file, inputs and float32 references in a folder."""

import hashlib
import io
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.workloads import INFERENCES, Array, Inference, Inputs

PACKAGE = Path(__file__).resolve().parent
ROLES = ("timed", "unseen")


@dataclass(frozen=True)
class Sample:
    inputs: Inputs
    reference: Array


@dataclass(frozen=True)
class Files:
    workload: Inference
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
                role, name = key.split(".")
                arrays[role][name] = array
        return [Sample(reference=each.pop("reference"), inputs=each) for each in arrays.values()]

    def save_samples(self, timed: Sample, unseen: Sample) -> None:
        arrays = {
            f"{role}.{name}": array
            for role, sample in zip(ROLES, (timed, unseen), strict=True)
            for name, array in {**sample.inputs, "reference": sample.reference}.items()
        }
        archive = io.BytesIO()
        np.savez(archive, allow_pickle=False, **arrays)
        _write_whole(self.references, archive.getvalue())

    def save_onnx(self, model: bytes) -> None:
        _write_whole(self.onnx, model)

    def _path(self, suffix: str) -> Path:
        # Named after the code that makes them, so that editing it retires the old files.
        sources = (PACKAGE / f"{name}.py" for name in ("workloads", "networks", "export"))
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
        return self.folder / f"{self.workload.name}.{digest[:8]}.{suffix}"


def model_and_inputs(workload: str, folder: str | Path) -> tuple[Path, Inputs]:
    """Return a workload's ONNX file, exported into `folder` if need be, and inputs for it."""
    files = Files(INFERENCES[workload], Path(folder))
    prepare([files.workload], files.folder, references=False)
    return files.onnx, files.workload.draw(np.random.default_rng(0))


def prepare(
    workloads: Iterable[Inference], folder: Path, *, onnx: bool = True, references: bool = True
) -> None:
    """Make whichever files `folder` lacks, with a process for each model and kind of file."""
    jobs = defaultdict(list)
    for workload in workloads:
        files = Files(workload, folder)
        if onnx and not files.onnx.exists():
            jobs["onnx", workload.model].append(workload.name)
        if references and not files.references.exists():
            jobs["references", workload.model].append(workload.name)

    folder.mkdir(parents=True, exist_ok=True)
    # Exporting is serial, so the cores are shared among the jobs that compute references.
    sharers = sum(job == "references" for job, _ in jobs) or 1
    threads = {"onnx": 1, "references": max(1, (os.cpu_count() or 1) // sharers)}
    processes = {
        f"{job} for {model}": subprocess.Popen(
            [sys.executable, "-m", "benchmarks.export", job, folder.resolve(), *names],
            cwd=PACKAGE.parent,
            env={"OMP_NUM_THREADS": str(threads[job]), **os.environ},
        )
        for (job, model), names in jobs.items()
    }
    if failed := [job for job, process in processes.items() if process.wait() != 0]:
        raise RuntimeError(f"could not prepare {', '.join(failed)}")


def _write_whole(path: Path, data: bytes) -> None:
    """An interrupted run must not leave half a file for the next to reuse."""
    unfinished = path.with_name(f"{path.name}.{os.getpid()}")
    unfinished.write_bytes(data)
    unfinished.replace(path)
