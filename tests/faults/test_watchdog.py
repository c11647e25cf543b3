"""Long work reaches the driver in parts."""

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.backends import pacing
from anygpu.backends.base import Barrier, Capabilities, Dispatch
from tests.checking import assert_close, build, check, random
from tests.faults import driver

FLOOR = Capabilities()


def dispatch(share, grid=(1000, 1, 1)):
    return Dispatch(None, grid, None, (), share=share)


def test_parts_keep_the_order_and_the_budget():
    commands = [
        x for share in (0.6, 0.3, 0.2, 0.9, 0.05, 0.5) for x in (dispatch(share), Barrier())
    ]
    parts = pacing.submissions(commands, FLOOR)
    assert [x for part in parts for x in part] == commands
    assert [len(part) for part in parts] == [4, 2, 4, 2]
    assert len(pacing.submissions([dispatch(0)] * 50_000, FLOOR)) > 1
    assert pacing.submissions([], FLOOR) == [[]]


@pytest.mark.parametrize("grid", [(1000, 1, 1), (3, 1, 1), (64, 70, 1), (64, 2, 1), (64, 11, 1)])
def test_slices_cover_the_grid_once(grid):
    parts, numbers = pacing.submissions([dispatch(7.5, grid)], FLOOR), []
    for part in parts:
        assert sum(x.share for x in part) <= 1 or [x.grid for x in part] == [(1, 1, 1)]
        for x in part:
            rows, columns = np.indices(x.grid[1::-1])
            numbers += [*(x.first_group + rows * grid[0] + columns).flat]
    assert numbers == list(range(np.prod(grid)))


def test_a_small_integrated_gpu_takes_seconds_over_no_submission(device):
    """One product of 137 GFLOP, which is recorded and not run."""
    assert pacing.budget(Capabilities(rate=400e9, bandwidth=30e9)) <= 16e9
    graph = anygpu.Graph()
    x = graph.input("x", ["n", "n"], "float32")
    program = device.compile(graph, {"y": x @ x})
    _, submissions = program.bind({"x": np.empty((4096, 4096), np.float32)}, {}).form
    budget = pacing.budget(device.capabilities)
    assert (submissions + 1) * budget > 2 * 4096**3


@pytest.fixture
def tight(monkeypatch):
    monkeypatch.setattr(pacing, "budget", lambda *_: 400_000)


def layers(x, w):
    for _ in range(3):
        x = ops.softmax(x @ w, -1) * 50
    return x, ops.reduce_sum(x, 0), ops.cumulative_sum(x, 1)


def test_results_are_the_same(any_device, tight):
    check(any_device, layers, random(300, 64), random(64, 64) / 30)


def test_through_slangpy(tight, monkeypatch):
    counts, cut = [], pacing.submissions
    monkeypatch.setattr(pacing, "submissions", lambda *x: counts.append(len(y := cut(*x))) or y)
    check(anygpu.Device("slangpy-vulkan"), layers, random(300, 64), random(64, 64) / 30)
    assert max(counts) >= 20


def test_the_driver_sees_more_submissions_as_sizes_grow(own, monkeypatch):
    monkeypatch.setattr(pacing, "budget", lambda *_: 12_000_000)
    graph = anygpu.Graph()
    a, b = graph.input("a", [512, "k"], "float32"), graph.input("b", ["k", 512], "float32")
    program, seen = own.compile(graph, {"y": a @ b}, prefer="scalar_product *"), []
    for depth in (8, 16, 64, 8):  # the grid stays the same
        x, y = random(512, depth), random(depth, 512)
        with driver.counting(own, "QueueSubmit") as counts:
            assert_close(program(a=x, b=y)["y"], x @ y)
        seen.append(counts["QueueSubmit"])
    assert 1 < seen[0] == seen[3] < seen[2]


def test_a_command_list_of_short_runs_is_cut_too(own, tight):
    x = random(1000)
    program = own.compile(*build(lambda x: x + 1, [x]))
    tensors, commands = [own.tensor(x), own.empty([1000])], own.commands()
    for turn in range(40):
        commands.dispatch(program, {"x0": tensors[turn % 2]}, {"y0": tensors[1 - turn % 2]})
    with driver.counting(own, "QueueSubmit") as counts:
        own.queue.submit(commands).wait()
    assert 1 < counts["QueueSubmit"] < 40
    assert_close(tensors[0].numpy(), x + 40)


def test_ordinary_work_is_one_submission(own):
    arrays = [random(300, 64), random(64, 64) / 30]
    program = own.compile(*build(layers, arrays))
    program(x0=arrays[0], x1=arrays[1])
    with driver.counting(own, "QueueSubmit") as counts:
        program(x0=arrays[0], x1=arrays[1])
    assert counts["QueueSubmit"] == 1
