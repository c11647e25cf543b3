"""The host's memory does not grow with the sizes that were seen, or the sessions that are gone."""

import collections
import functools
import gc
import random
import threading

import numpy as np
import pytest

import anygpu
from anygpu.backends.base import Shader
from anygpu.ir import guards
from anygpu.runtime import gpu_program, plans, submission
from anygpu.session import interpreter, report
from benchmarks import soak
from tests.images.models import parse

LRU_CACHE = type(functools.lru_cache(len))


def bounded_caches():
    return [
        each
        for each in gc.get_objects()
        if type(each) is LRU_CACHE
        and f"{each.__module__}".startswith("anygpu")
        and each.cache_info().maxsize is not None
    ]


def alive():
    """Our objects, by type. A fixed number of submissions is remembered."""
    gc.collect()
    kinds = collections.Counter(map(type, gc.get_objects()))
    ours = {x: count for x, count in kinds.items() if f"{x.__module__}".startswith("anygpu")}
    return collections.Counter({x: n for x, n in ours.items() if "waiting" not in x.__module__})


@pytest.fixture(scope="module")
def growth():
    """The objects that more steps leave behind."""
    gc.unfreeze()
    frozen_caches = bounded_caches()
    gc.freeze()

    def census():
        for cache in (*frozen_caches, *bounded_caches()):
            cache.cache_clear()  # it would take long to fill
        counts = alive()
        while counts - (later := alive()):  # a weak dictionary's keys go a round after its values
            counts = later
        return counts

    def measure(step, steps):
        for number in range(steps):
            step(number)
        before = census()
        for number in range(steps, 2 * steps):
            step(number)
        return census() - before

    return measure


@pytest.fixture
def small_limits(monkeypatch):
    """So that a few sizes fill every cache."""
    monkeypatch.setattr(gpu_program, "_MOST_BOUND", 3)
    monkeypatch.setattr(plans, "_MOST_PLANS", 3)
    monkeypatch.setattr(submission, "_MOST_RECORDINGS", 3)
    monkeypatch.setattr(interpreter, "_MOST_BRANCHES", 3)
    monkeypatch.setattr(report, "_MOST_PLANS", 3)


@pytest.mark.parametrize("anew", ["sizes", "plan", "import"])
def test_sizes_that_never_repeat(device, growth, small_limits, monkeypatch, anew):
    def negative(x):
        if anew == "import":
            return -anygpu.ops.reshape(x, [x.graph.guards.fix(x.size)])
        return -x

    if anew == "plan":
        monkeypatch.setattr(guards, "bucket", lambda size: (size, size))
    model = parse("(float[n] x) => (float[n] y)", "y = Neg(x)")
    session = anygpu.Session(model, device, fallback=False, operators={"::Neg": negative})

    def step(number):
        x = np.ones(300 + number, np.float32)
        assert session.run({"x": x})["y"].sum() == -x.size

    with plans.waiting_for_the_best():  # or work in the background would be counted
        grown = growth(step, 12)
    assert grown.pop(Shader, 0) <= 3 and not grown


@pytest.mark.parametrize("name", ["decoder", "control"])
def test_sessions_that_were_dropped(device, growth, name):
    runs = soak.Soak(device, [name], 10**9)
    assert not growth(lambda _: list(runs.visit(name, runs.session(name), random.Random(1))), 2)


def test_a_sessions_thread_goes_with_it(device):
    before = set(threading.enumerate())
    session = anygpu.Session(parse("(float[3] x) => (float[3] y)", "y = Neg(x)"), device)
    assert session.run_async({"x": np.ones(3, np.float32)}).result()["y"].sum() == -3
    (thread,) = set(threading.enumerate()) - before
    del session
    for _ in range(600):  # the thread may hold the session a moment longer than its result
        gc.collect()
        thread.join(0.1)
        if not thread.is_alive():
            break
    assert not thread.is_alive()
