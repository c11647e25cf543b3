"""The benchmark's checks and bookkeeping, with the CPU provider standing in for a GPU."""

import json
import os

import numpy as np
import onnx
import pytest

from benchmarks import report, timing
from benchmarks.__main__ import main
from benchmarks.contenders import Contender, Model, Product
from benchmarks.isolation import run_isolated
from benchmarks.measure import Result, measure
from benchmarks.prepare import Files, Sample, model_and_inputs, prepare
from benchmarks.workloads import INFERENCES, Matmul

SMALLEST = INFERENCES["minilm-1"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    prepare([SMALLEST], folder)
    return folder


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

    def matmul(self, a, b):
        return Product(self.answer(a, b), lambda repeats: 1e-3)


class Crash(Matmul):
    """A workload that ends the process which measures it."""

    name = "crash"

    def __init__(self):
        pass

    @property
    def size(self):
        os._exit(7)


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
    assert document["version"] == 1 and document["hardware"]["cores"]
    assert blank["timing"] is None and blank["note"] in capsys.readouterr().out
    assert measured["timing"]["runs"] and not measured["wrong"]


def test_a_wrong_result_fails_the_run(folder, tmp_path, capsys):
    kept, altered = Files(SMALLEST, folder), Files(SMALLEST, tmp_path)
    altered.save_onnx(kept.onnx.read_bytes())
    first, second = kept.samples()
    altered.save_samples(first, Sample(second.inputs, second.reference * 1.05))
    status, document = run_command(tmp_path, tmp_path / "results.json", "cpu")
    assert status == 1 and document["results"][0]["wrong"]
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize("factor", [1, np.nan])
def test_stale_and_nan_results_are_wrong(folder, factor):
    first, _ = Files(SMALLEST, folder).samples()
    assert measure("cpu", Fake(first.reference * factor), SMALLEST, folder).wrong


def test_the_product_is_checked(tmp_path):
    assert not measure("anygpu", Fake(np.matmul), Matmul(32), tmp_path).wrong
    assert measure("anygpu", Fake(lambda a, b: a @ b.T), Matmul(32), tmp_path).wrong


def test_a_crash_costs_one_result(folder):
    crashed, measured = run_isolated("cpu", [Crash(), SMALLEST], folder, "auto", 300)
    assert crashed.note == "crashed, status 7"
    assert measured.milliseconds is not None


def test_the_export_is_reused_and_its_inputs_are_padded(folder):
    written = Files(SMALLEST, folder).onnx.stat().st_mtime_ns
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
