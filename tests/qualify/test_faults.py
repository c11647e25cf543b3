"""The whole command, on machines with faulty kernels, drivers and providers."""

import os
from pathlib import Path

import numpy as np

from anygpu.qualify.contenders.discovery import _manifests

WRONG, BROKEN = 3, 4
SIMPLE = "(float[4] x) => (float[4] y) { t = Tanh(x) y = Erf(t) }"


def test_a_faulty_metacommand_is_named(model, qualify):
    path = model(
        """(float[n, 8] x) => (float[n, 4] y) {
            good = MatMul(x, w1)  active = Tanh(good)
            bad = MatMul(active, w2)  biased = Add(bad, bias)  positive = Relu(biased)
            y = MatMul(positive, w3)
        }""",
        w1=(8, 12),
        w2=(12, 16),
        bias=(16,),
        w3=(16, 4),
    )
    ended = qualify(path, "--size", "n=6", plant="metacommands")
    check = ended.gpu["check"]
    found = check["difference"]
    assert (ended.status, check["verdict"], check["portable_right"]) == (WRONG, "wrong", True)
    assert (found["node"], found["op"], found["cause"]) == ("/bad/MatMul", "MatMul", "node")
    assert found["metacommand"] and found["kernel"].startswith("short_product")
    assert "/bad/MatMul" in ended.out
    assert ended.results["ort-cpu"]["check"]["verdict"] == "right"


def test_a_fault_that_showing_values_would_hide_is_named(model, qualify):
    path = model(
        """(float[3, 16] x) => (float[3, 16] y) <float two = {2}, float epsilon = {1e-5}> {
            mean = ReduceMean<axes = [-1]>(x)  centred = Sub(x, mean)  square = Pow(centred, two)
            variance = ReduceMean<axes = [-1]>(square)  safe = Add(variance, epsilon)
            deviation = Sqrt(safe)  normal = Div(centred, deviation)
            y = Softmax(normal)
        }"""
    )
    found = qualify(path, plant="metacommands").gpu["check"]["difference"]
    assert found["node"] == "/normal/Div"
    assert found["metacommand"] and found["kernel"].startswith("biased_norm")


def test_a_stale_result_is_wrong_without_onnxruntime_too(model, qualify):
    ended = qualify(model(SIMPLE), plant="stale_results no_onnxruntime")
    assert "NumPy" in ended.machine["reference"]
    assert (ended.status, ended.gpu["check"]["verdict"]) == (WRONG, "wrong")
    assert ended.results["cpu"]["check"]["verdict"] == "right"


def test_a_crash_is_reported_without_paths(model, qualify, tmp_path):
    ended = qualify(model(SIMPLE), plant="crash_in_a_run")
    assert (ended.status, ended.gpu["status"]) == (BROKEN, "crashed")
    assert "fault in libbad.so" in ended.gpu["error"]
    assert str(Path.home()) not in ended.text and tmp_path.name not in ended.text
    assert ended.results["ort-cpu"]["timing"]["ratio"] == 1


def test_a_hang_is_reported(model, qualify):
    ended = qualify(model(SIMPLE), "--timeout=5", plant="hang_in_a_run")
    assert (ended.status, ended.gpu["status"]) == (BROKEN, "hung")
    assert ended.results["ort-cpu"]["check"]["verdict"] == "right"


def test_a_driver_that_crashes_when_listed_does_not_take_the_others(model, qualify, tmp_path):
    (bad := tmp_path / "bad.json").write_text("{}")
    drivers = os.pathsep.join([str(bad), *_manifests()])
    ended = qualify(model(SIMPLE), plant="one_driver_crashes_in_listing", VK_DRIVER_FILES=drivers)
    assert ended.status == BROKEN
    assert "while listing devices" in ended.results["bad.json"]["error"]
    assert ended.gpu["check"]["verdict"] == "right"


def test_gpu_providers_are_tried_though_listing_devices_hangs(model, qualify):
    ended = qualify(model(SIMPLE), "--timeout=5", plant="gpu_providers hang_in_listing")
    directml, cuda = ended.results["ort-directml"], ended.results["ort-cuda"]
    assert (ended.status, ended.machine["results"][0]["status"]) == (BROKEN, "hung")
    assert [(x["node"], x["op"]) for x in directml["fallbacks"]] == [("/y/Erf", "Erf")]
    assert (cuda["status"], cuda["timing"]) == ("unavailable", None)
    assert "load library libcublas.so" in cuda["error"]


def test_random_numbers_strings_maps_and_nans_are_no_fault(model, qualify):
    path = model(
        """(float[2, 3] x, string[2] word) => (
            float[2, 3] noisy, float[2, 3] noise, float[2, 3] logs, string[2] label,
            seq(map(int64, float)) scores
        ) {
            noise = RandomNormalLike(x)  noisy = Add(x, noise)
            shifted = Sub(x, half)  logs = Log(shifted)
            label = StringNormalizer<case_change_action = "UPPER", locale = "C">(word)
            soft = Softmax(x)  scores = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5, 6]>(soft)
        }""",
        half=np.float32(0.5),
    )
    ended = qualify(path)
    assert ended.status == 0, ended.out
    assert {x["check"]["verdict"] for x in ended.results.values()} == {"right"}
    assert "StringNormalizer" in [x["op"] for x in ended.gpu["fallbacks"]]
    timing, memory = ended.gpu["timing"], ended.gpu["memory"]
    assert timing["runs"] >= 3 and timing["p99_ms"] >= timing["median_ms"] > 0
    assert memory["host_bytes"] > 0 and memory["device_bytes"] > 0
