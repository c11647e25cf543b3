"""The benchmark's checks and bookkeeping, with the CPU provider standing in for a GPU."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest

from benchmarks import measure, prepare, report, schedule, timing
from benchmarks.__main__ import main
from benchmarks.cells import Cell
from benchmarks.contenders import Contender, Kernel, Model
from benchmarks.isolation import Failure, Worker
from benchmarks.prepare import Files, Sample, model_and_inputs
from benchmarks.results import Result
from benchmarks.workloads import WORKLOADS

SMALLEST = WORKLOADS["minilm-1"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    files = Files(SMALLEST.inference, tmp_path_factory.mktemp("benchmarks"))
    with ThreadPoolExecutor() as pool:
        for future in prepare.start(pool, onnx=[files], references=[files]).values():
            future.result()
    return files.folder


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(timing, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(timing, "MEASURED_SECONDS", 0)


class Fake(Contender):
    """Gives the same answer whatever it is asked."""

    def __init__(self, answer):
        self.answer = answer

    def describe(self):
        return {}

    def load(self, files, example):
        return Model(lambda inputs: self.answer)

    def kernel(self, operation, operands):
        return Kernel(self.answer(*operands), lambda repeats: 1e-3)


def run_command(folder, output, *contenders):
    arguments = ["--workloads", SMALLEST.name, "--keep", str(folder), "--json", str(output)]
    status = main([*arguments, "--device", "no-such-device", "--contenders", *contenders])
    return status, json.loads(output.read_text())


def timed(workload, contender, milliseconds, error=0.0):
    return Result(workload, contender, timing.Timing(milliseconds, milliseconds, 1, []), error)


def test_one_run_with_a_contender_that_is_unavailable(folder, tmp_path, capsys):
    status, document = run_command(folder, tmp_path / "results.json", "anygpu", "cpu")
    blank, measured = document["results"]
    assert status == 0
    assert document["version"] == 2 and document["hardware"]["cores"]
    assert blank["timing"] is None and blank["note"] in capsys.readouterr().out
    assert measured["timing"]["runs"] and not measured["wrong"]


def test_a_wrong_result_fails_the_run(folder, tmp_path, capsys):
    kept, altered = Files(SMALLEST.inference, folder), Files(SMALLEST.inference, tmp_path)
    altered.save_onnx(kept.onnx.read_bytes())
    first, second = kept.samples()
    altered.save_samples([first, Sample(second.inputs, second.reference * 1.05)])
    status, document = run_command(tmp_path, tmp_path / "results.json", "cpu")
    assert status == 1 and document["results"][0]["wrong"]
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize("factor", [1, np.nan])
def test_stale_and_nan_results_are_wrong(folder, factor):
    first, _ = Files(SMALLEST.inference, folder).samples()
    assert measure.latency(Fake(first.reference * factor), SMALLEST, folder)().error > 0.2


def test_the_product_is_checked(tmp_path):
    small = replace(WORKLOADS["matmul"], shape=(32, 32))
    assert measure.matmul(Fake(np.matmul), small, tmp_path)().error < 1e-3
    assert measure.matmul(Fake(lambda a, b: a @ b.T), small, tmp_path)().error > 0.2


def test_a_worker_outlives_a_crash_and_a_hang():
    worker = Worker(torch=False)
    with pytest.raises(Failure, match="crashed, status 7"):
        worker.call(os._exit, 7, timeout=None)
    with pytest.raises(Failure, match="no result in"):
        worker.call(time.sleep, 1000, timeout=0.01)
    assert worker.call(abs, -1, timeout=None) == 1
    worker.close()


def test_a_failure_costs_one_cell_of_those_that_share_a_process(folder):
    broken = replace(SMALLEST, name="broken", measure="matmul")
    cells = [Cell(workload, "cpu", "auto", folder) for workload in (SMALLEST, broken)]
    failed, measured = schedule.run(cells, schedule.Limits(processes=1, seconds=300))
    assert failed.workload == "broken" and failed.note.startswith("failed: IndexError")
    assert measured.milliseconds is not None


def test_the_export_is_reused_and_its_inputs_are_padded(folder):
    written = Files(SMALLEST.inference, folder).onnx.stat().st_mtime_ns
    path, inputs = model_and_inputs(SMALLEST.name, folder)
    assert path.stat().st_mtime_ns == written
    assert 0 < inputs["attention_mask"].mean() < 1
    assert not {"Shape", "IsNaN"} & {node.op_type for node in onnx.load(path).graph.node}


def test_ratios_use_the_best_right_result_and_average_only_whole_columns():
    results = [
        timed("bert-1", "anygpu", 2),
        timed("bert-1", "webgpu", 10),
        timed("bert-1", "eager", 4),
        timed("bert-1", "compile", 1),
        timed("bert-32", "anygpu", 4),
        Result("bert-32", "webgpu", note="crashed"),
        timed("bert-32", "eager", 32),
        timed("bert-32", "compile", 1, error=1.0),
    ]
    assert report.ratios(results) == {
        "WebGPU / anygpu": {"bert-1": 5},
        "Eager / anygpu": {"bert-1": 2, "bert-32": 8, report.MEAN: pytest.approx(4)},
        "anygpu / best CUDA": {"bert-1": 2, "bert-32": 0.125, report.MEAN: pytest.approx(0.5)},
    }
    assert report.MEAN in report.markdown(results)
