"""The benchmark's checks and bookkeeping, on small models."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import torch

import anygpu.torch
from benchmarks import (
    export,
    measure,
    networks,
    prepare,
    redraw,
    references,
    report,
    results,
    schedule,
    timing,
)
from benchmarks.__main__ import main
from benchmarks.architectures import ARCHITECTURES, Signal, Text
from benchmarks.cells import Cell
from benchmarks.contenders import CONTENDERS, Contender, Kernel, Model
from benchmarks.contenders.pytorch import to_channels_last
from benchmarks.isolation import Failure, Worker
from benchmarks.language import comparison
from benchmarks.models import MODELS, TOLERANCE, Inference, relative_error
from benchmarks.networks.decoder import StaticLlama
from benchmarks.prepare import Files, Sample, model_and_inputs
from benchmarks.results import Result
from benchmarks.targets import TARGETS
from benchmarks.workloads import GROUPS, HELD_OUT, WIDE, WORKLOADS, Training, select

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


@pytest.mark.parametrize(
    "small",
    [
        Training("resnet", "ResNet", (16, 32), ((1,), 8)),
        pytest.param(Training("gpt2", "GPT2", (2, 8), (1, 1, 21)), marks=pytest.mark.slow),
    ],
    ids=lambda small: small.name,
)
def test_a_training_step_is_checked(small, tmp_path):
    workload = replace(WORKLOADS["train-gpt2"], training=small)
    contender = CONTENDERS["torch-eager"].open("vulkan")
    try:
        assert measure.training(contender, workload, tmp_path)().error < TOLERANCE
        loss, first, *others = torch.load(path := tmp_path / f"{small.name}.pt")
        torch.save([loss, first * 1.1, *others], path)
        assert measure.training(contender, workload, tmp_path)().error > TOLERANCE
    finally:
        anygpu.torch.allow_fallback(True)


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


@pytest.fixture(scope="module")
def ours():
    return CONTENDERS["anygpu"].open("vulkan")


def shrunk(name, folder, monkeypatch, **sizes):
    """A workload whose model has these sizes, with its files written."""
    workload = WORKLOADS[name]
    files = Files(workload.inference, folder)
    monkeypatch.setitem(MODELS, files.inference.model, replace(files.inference.sizes, **sizes))
    export.write([files])
    references.write([files])
    return workload


TINY_DECODER = {"layers": 1, "width": 64, "heads": 4, "key_heads": 2, "hidden": 64}
TINY_DECODER |= {"vocabulary": 96, "past": 8, "tokens": 8, "timed": 4}
TINY_ENCODER = {"layers": 1, "width": 32, "heads": 2, "length": 12, "vocabulary": 128}


@pytest.mark.parametrize("name", ["smollm2", "smollm2-int4"])
def test_decoding_grows_the_cache(ours, name, tmp_path, monkeypatch):
    workload = shrunk(name, tmp_path, monkeypatch, **TINY_DECODER)
    found = measure.decoding(ours, workload, tmp_path)()
    assert found.error < TOLERANCE and found.timing.runs == 4


def test_the_peers_static_cache_decodes_the_same(tmp_path, monkeypatch):
    inference = shrunk("smollm2", tmp_path, monkeypatch, **TINY_DECODER).inference
    sample, sizes = Files(inference, tmp_path).samples()[0], inference.sizes
    network = StaticLlama(networks.build("smollm2", "float32", fused=True))
    for number, name in enumerate(sizes.carried.values()):
        network.cache(number)[:, :, : sizes.past] = torch.from_numpy(sample.inputs[name])
    logits = [
        network(torch.from_numpy(call["input_ids"]), torch.from_numpy(call["position_ids"]))
        for call in sizes.calls(sample.inputs)
    ]
    assert relative_error(torch.cat(logits, dim=1).numpy(), sample.reference) < 1e-5


def test_each_length_but_the_one_loaded_with_is_timed(ours, tmp_path, monkeypatch):
    workload = shrunk("lengths", tmp_path, monkeypatch, **TINY_ENCODER)
    found = measure.lengths(ours, workload, tmp_path)()
    assert found.error < TOLERANCE and found.timing.runs == 4


def test_a_start_and_memory_are_measured_on_a_right_result(ours, tmp_path, monkeypatch):
    workload = shrunk("upscaler-1", tmp_path, monkeypatch, height=8, width=8)
    assert measure.cold_start(ours, workload, tmp_path)().error < TOLERANCE
    assert measure.precompiled_start(ours, workload, tmp_path)().error < TOLERANCE
    assert not any(path.is_dir() for path in tmp_path.iterdir())
    found = measure.memory(ours, workload, tmp_path)
    assert found.error < TOLERANCE and found.details["bytes"] > 0


def sized(*shapes, **options):
    return [x if isinstance(x, Text) else Signal(x) for x in shapes], options


ONE_LAYER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TWO_STAGES = {"depths": [2, 1], "num_labels": 40}
VIT = ONE_LAYER | {"num_hidden_layers": 4, "reshape_hidden_states": False, "image_size": 28}
VITDET = ARCHITECTURES["vitmatte"].options["backbone_config"] | ONE_LAYER
VITDET |= {"window_size": 2, "residual_block_indices": [0], "out_features": ["stage1"]}
WORDS = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TINY = {
    "sd-vae": sized((4, 4, 4), widths=(64, 32)),
    "sd-unet": sized((4, 8, 8), (1,), (5, 16), widths=(32, 64), text=16),
    "dit": sized((4, 8, 8), (1,), layers=1, width=32, heads=2, side=4),
    "flux": sized((12, 64), (4, 16), (1,), (16, 3), heads=2, axes=(4, 6, 6), text=16),
    "convnext": sized((3, 32, 32), num_stages=2, hidden_sizes=[16, 32], **TWO_STAGES),
    "swin": sized(
        (3, 32, 32), image_size=32, embed_dim=16, num_heads=[1, 2], window_size=4, **TWO_STAGES
    ),
    "efficientnet": sized((3, 64, 64)),
    "r3d": sized((3, 4, 16, 16)),
    "yolo": sized((3, 64, 64), width=8),
    "sam": sized(
        (3, 64, 64),
        **ONE_LAYER | {"num_hidden_layers": 2},
        **{"image_size": 64, "window_size": 3, "global_attn_indexes": [1], "mlp_dim": 32},
        output_channels=16,
    ),
    "deeplab": sized((3, 32, 32)),
    "segformer": sized((3, 64, 64), num_encoder_blocks=2, hidden_sizes=[16, 32], **TWO_STAGES),
    "vitmatte": sized((4, 32, 32), hidden_size=32, backbone_config=VITDET),
    "unet3d": sized((1, 8, 8, 8), widths=(8, 16)),
    "esrgan": sized((3, 8, 8), groups=1, width=8),
    "style": sized((3, 16, 16), blocks=1, width=4),
    "depth-anything": sized(
        (3, 28, 28),
        backbone_config=VIT | {"model_type": "dinov2", "out_indices": [1, 2, 3, 4]},
        **{"reassemble_hidden_size": 32, "neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 8},
    ),
    "raft": sized((3, 32, 48), (3, 32, 48), steps=2, width=16, levels=2, radius=1),
    "whisper-small": sized(
        (80, 32), max_source_positions=16, encoder_layers=1, d_model=48, encoder_ffn_dim=32
    ),
    "wav2vec2": sized((4000,), conv_dim=[16] * 7, intermediate_size=32, **ONE_LAYER),
    "hifigan": sized(
        (8, 80), upsample_initial_channel=32, upsample_rates=[4], upsample_kernel_sizes=[8]
    ),
    "lstm": sized((6, 8), inputs=8, width=16),
    "modernbert": sized(
        Text(24, 99), local_attention=8, **WORDS, **ONE_LAYER | {"num_hidden_layers": 2}
    ),
    "qwen3": sized(Text(24, 99), num_key_value_heads=1, head_dim=16, **WORDS, **ONE_LAYER),
    "t5": sized(Text(24, 99), vocab_size=99, num_layers=1, d_model=32, d_ff=32, num_heads=2),
}


def tiny(model, folder, monkeypatch):
    whole, (inputs, options) = ARCHITECTURES[model], TINY[model]
    if "Torchvision" in whole.builder:
        pytest.importorskip("torchvision")
    inputs, options = dict(zip(whole.inputs, inputs, strict=True)), whole.options | options
    name = Inference(model, whole.batch).name
    return shrunk(name, folder, monkeypatch, inputs=inputs, options=options)


@pytest.mark.parametrize("model", ARCHITECTURES)
def test_each_architecture_exports_what_its_peers_compute(model, tmp_path, monkeypatch):
    workload = tiny(model, tmp_path, monkeypatch)
    assert measure.latency(CONTENDERS["cpu"].open("auto"), workload, tmp_path)().error < TOLERANCE

    sample = Files(workload.inference, tmp_path).samples()[0]
    with torch.no_grad():
        network = networks.build(model, "float16", fused=True)
    to_channels_last(network)
    output = network(*map(torch.from_numpy, sample.inputs.values()))
    assert output.dtype == torch.float16
    assert relative_error(output.numpy(), sample.reference) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("model", ARCHITECTURES)
def test_each_architecture_runs_on_the_gpu(ours, model, tmp_path, monkeypatch):
    workload = tiny(model, tmp_path, monkeypatch)
    assert measure.latency(ours, workload, tmp_path)().error < TOLERANCE


def test_a_static_quantisation_is_checked(ours, tmp_path, monkeypatch):
    workload = shrunk("bert-32-qdq", tmp_path, monkeypatch, **TINY_ENCODER)
    graph = onnx.load(Files(workload.inference, tmp_path).onnx).graph
    makers = {name: node.op_type for node in graph.node for name in node.output}
    operands = {makers[x] for node in graph.node if node.op_type == "MatMul" for x in node.input}
    assert operands == {"DequantizeLinear"}
    assert measure.latency(ours, workload, tmp_path)().error < TOLERANCE


def test_only_qdq_models_have_the_wider_tolerance():
    assert not timed("bert-32-qdq", "anygpu", 1, error=0.05).wrong
    assert timed("bert-32-qdq", "anygpu", 1, error=0.15).wrong
    assert timed("bert-32", "anygpu", 1, error=0.05).wrong


def test_webgpus_captured_graph_reads_each_new_input(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime_ep_webgpu")
    workload = shrunk("minilm-1-float32", tmp_path, monkeypatch, **TINY_ENCODER)
    webgpu = CONTENDERS["webgpu"].open("auto")
    found = measure.latency(webgpu, workload, tmp_path)()
    assert found.error < 1e-4 and not found.note
    # Version 0.4.0 replays this one wrongly.
    assert measure.latency(webgpu, tiny("dit", tmp_path, monkeypatch), tmp_path)().error < TOLERANCE


def test_a_third_of_the_models_is_left_out_unless_asked_for():
    def names(*asked, **options):
        return {workload.name for workload in select(list(asked), **options)}

    models = {WORKLOADS[name].inference.model for name in WIDE}
    assert len(models) <= 3 * len(HELD_OUT) < len(models) + 3
    assert not names(*GROUPS, "wide") & set(HELD_OUT)
    assert names("wide") | names("held-out") == names("wide", held_out=True) == set(WIDE)
    assert names(HELD_OUT[0]) == {HELD_OUT[0]}


@pytest.mark.parametrize("workload", GROUPS["bandwidth"], ids=lambda workload: workload.name)
def test_large_kernels_are_checked_to_their_last_row(ours, workload, tmp_path):
    workload = replace(workload, shape=(1025, 16))
    assert measure.bandwidth(ours, workload, tmp_path)().error < 1e-3

    def unfinished(*operands):
        return ours.kernel(workload.name, operands).result * (np.arange(1025) < 1024)[:, None]

    assert measure.bandwidth(Fake(unfinished), workload, tmp_path)().error > TOLERANCE


def test_ratios_use_the_best_right_result_and_average_only_whole_columns():
    found = [
        timed("bert-1", "anygpu", 2),
        timed("bert-1", "webgpu", 10),
        timed("bert-1", "eager", 4),
        timed("bert-1", "compile", 1),
        timed("bert-32", "anygpu", 4),
        Result("bert-32", "webgpu", note="crashed"),
        timed("bert-32", "eager", 32),
        timed("bert-32", "compile", 1, error=1.0),
    ]
    assert report.ratios(found, ["bert-1", "bert-32"], mean=True) == {
        "anygpu / best CUDA": {"bert-1": 2, "bert-32": 0.125, report.MEAN: pytest.approx(0.5)},
        "WebGPU / anygpu": {"bert-1": 5},
    }


OURS = ("anygpu", "portable", "slangpy-vulkan", "cuda", "provider", "torch-eager", "torch-compiled")


def whole_run():
    """A result for every cell, in which anygpu takes a tenth of each peer's time."""
    details = {"dispatches": 45, "metacommands": 30, "tflops": 400, "gb_per_s": 3000}
    details |= {"bytes": 2**28, "reserved_bytes": 2**29, "repeated_ms": 0.5}
    details |= {"lengths": [1, 10], "scratch_bytes": [2**20, 10 * 2**20]}
    found = {
        (workload.name, name): replace(
            timed(workload.name, name, 1 if name in OURS else 10), details=details
        )
        for workload in WORKLOADS.values()
        for name in workload.contenders
    }
    return found | {("cold-start", "anygpu"): timed("cold-start", "anygpu", 3)}


def verdicts(text):
    return [line.split("|")[-2].strip() for line in text.splitlines()[-len(TARGETS) :]]


def test_one_run_judges_every_target():
    found = whole_run()
    assert set(verdicts(report.markdown(list(found.values())))) == {"met"}
    found["resnet50-1", "anygpu"] = timed("resnet50-1", "anygpu", 15)
    found["matmul", "anygpu"] = replace(found["matmul", "anygpu"], error=1.0)
    del found["bert-1", "compile"]
    text = report.markdown(list(found.values()))
    assert verdicts(text)[:5] == ["**missed**", "met", "**missed**", "met", "not measured"]
    assert "CUDA without compile" in text


def test_the_summary_gives_each_mean_with_its_worst_row():
    times = {"bert-1": 1, HELD_OUT[0]: 2, HELD_OUT[1]: 32}
    found = [timed(name, "anygpu", ms) for name, ms in times.items()]
    found += [timed(name, "compile-graph", 1) for name in times]
    found += [timed(name, "tf32", 0.1) for name in times]
    rows = [[x.strip() for x in row.split("|")[1:-1]] for row in report.markdown(found).split("\n")]
    ratio, worst = "anygpu / best CUDA", f"32.00, {HELD_OUT[1]}"
    assert ["All", ratio, f"3 of {len(WIDE)}", "4.00", worst] in rows
    assert ["Held out", ratio, f"2 of {len(HELD_OUT)}", "8.00", worst] in rows


def test_runs_on_one_gpu_combine_and_the_later_counts(tmp_path):
    first, second, other = (tmp_path / f"{name}.json" for name in ("first", "second", "other"))
    peer, old, new = (timed("bert-1", *x) for x in (("eager", 3), ("anygpu", 2), ("anygpu", 1)))
    results.save(first, [peer, old], {"gpu": "H100"})
    results.save(second, [new], {"gpu": "H100"})
    results.save(other, [new], {"gpu": "H200"})
    assert results.load(first, second) == [peer, new]
    with pytest.raises(ValueError, match="different GPUs: H100, H200"):
        results.load(first, other)


def test_tables_and_the_chart_are_redrawn_from_the_file(tmp_path, capsys):
    found = whole_run() | {("bert-1", "anygpu"): timed("bert-1", "anygpu", 1, error=np.inf)}
    results.save(tmp_path / "run.json", list(found.values()), {})
    redraw.main([str(tmp_path / "run.json"), "--chart", str(tmp_path / "chart.svg")])
    assert capsys.readouterr().out.strip() == report.markdown(list(found.values()))
    labels = list(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert "bert-32" in labels and "bert-1" not in labels


def test_language_models_are_timed_and_checked(tmp_path, capsys):
    options = ["--shapes", "tiny", "tiny-experts", "--lengths", "6", "12", "2", "--no-masked"]
    assert comparison.main([*options, "--no-peer", "--keep", str(tmp_path)]) == 0
    assert capsys.readouterr().out.count("Generating after 12, tokens/s") == 2
    np.save(path := tmp_path / "tiny" / "logits.npy", -np.load(path))
    assert comparison.main([*options[:2], *options[3:], "--no-peer", "--keep", str(tmp_path)]) == 1
