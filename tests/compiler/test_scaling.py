"""The work of compiling is in proportion to a graph's nodes, and its stack is bounded."""

import cProfile
import inspect
import pstats
import sys
from collections import Counter

import numpy as np
import onnxruntime
import pytest

import anygpu
from anygpu.backends.base import Capabilities, DeviceInfo, Feature
from anygpu.backends.idle import IdleBackend
from anygpu.runtime.device import opening
from anygpu.session.interpreter import LoadedBlock
from benchmarks import large_graphs
from benchmarks.scaling import FAMILIES, first_run
from tests.checking import assert_close

DEEP = ["elementwise", "views", "views_and_arithmetic", "crops", "diamonds", "shape_arithmetic"]
SLOW_WITH_SYMBOLS = {"convolutions", "summed_branches", "residual", "gates"}


class Backend(IdleBackend):
    longest_source = 0

    def pipelines(self, shaders):
        self.longest_source = max([self.longest_source, *(len(x.source) for x in shaders)])
        return super().pipelines(shaders)


def idle_device():
    """Slang and the driver work on each distinct shader once, and so are left out."""
    info = DeviceInfo("none:0", "", "idle", "", "none", "discrete", "", 0, ())
    features = frozenset({Feature.INT64, Feature.FLOAT64, Feature.DEVICE_ADDRESSES})
    device = anygpu.Device("cpu")
    device._attach(opening.trusting(Backend(info, Capabilities(features, buffers=24))))
    return device


def calls(family, nodes):
    profile = cProfile.Profile(subcalls=False, builtins=False)
    profile.runcall(first_run(idle_device(), family, nodes, family not in SLOW_WITH_SYMBOLS))
    return Counter({name: count for name, (_, count, *_) in pstats.Stats(profile).stats.items()})


@pytest.mark.parametrize("family", FAMILIES)
def test_no_function_is_called_much_more_often_for_each_node(family):
    """With four times the nodes, a quadratic step would be taken sixteen times as often."""
    few, many = calls(family, 50), calls(family, 200)
    assert any(name == "plan" for _, _, name in many)
    assert {name: n for name, n in many.items() if n > 8 * few[name] + 20 * 200} == {}


def test_a_stage_hands_on_only_what_is_still_needed(monkeypatch):
    handed, start = [], LoadedBlock._start
    monkeypatch.setattr(LoadedBlock, "_start", lambda *x: handed.append(len(x[1])) or start(*x))
    first_run(idle_device(), "fallbacks", 50, True)()
    assert len(handed) > 10 and max(handed) <= 4


@pytest.mark.parametrize("family", DEEP)
def test_depth_grows_neither_the_stack_nor_the_shaders(family):
    device, limit = idle_device(), sys.getrecursionlimit()
    run = first_run(device, family, 900, True)
    sys.setrecursionlimit(len(inspect.stack(0)) + 400)
    try:
        run()
    finally:
        sys.setrecursionlimit(limit)
    assert 0 < device._queue.backend.longest_source < 150_000


@pytest.mark.parametrize(
    ("family", "nodes"),
    [
        ("views", 60),
        ("views_and_arithmetic", 60),
        ("crops", 120),
        ("shape_arithmetic", 200),
        ("polynomials", 60),
        ("inputs", 40),
        ("skips", 150),
        ("branches_on_data", 30),
    ],
)
def test_results_are_right_beyond_where_the_bounds_set_in(device, family, nodes):
    model, feeds = large_graphs.build(family, nodes, True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    oracle = onnxruntime.InferenceSession(model.SerializeToString(), options)
    session = anygpu.Session(model, device, fallback=False)
    for given in (feeds, {name: np.concatenate([x, -x[:3]]) for name, x in feeds.items()}):
        for result, right in zip(session.run(given).values(), oracle.run(None, given), strict=True):
            assert_close(result, right, 1e-4)
