"""Threads that share a session or a device each get their own result, also on the first run."""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anygpu
from anygpu import ops
from benchmarks import soak
from tests.images.models import copier, parse
from tests.processes import programs
from tests.processes.models import COUNTING

THREADS = 8


@pytest.fixture(autouse=True)
def frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


def together(work):
    """Each thread gets its number."""
    start = threading.Barrier(THREADS)

    def run(number):
        start.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def numbers(seed, *shape):
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(np.float32)


@pytest.mark.parametrize("name", ["decoder", "control"])
def test_one_cold_session_with_states_or_control_flow(device, name):
    runs = soak.Soak(device, [name], 20 * THREADS)

    def work(number):
        dice, errors = random.Random(number), []
        while not runs.stop.is_set():
            errors += [error for _, error in runs.visit(name, runs.shared[name], dice)]
            runs.shared[name].report()
        return errors

    errors = [error for each in together(work) for error in each]
    assert len(errors) == 20 * THREADS and max(errors) < soak.TOLERANCE


def test_sizes_that_grow_scratch_cross_buckets_and_break_guards(any_device):
    model = parse(
        "(float[n, m] x, float[k, m] b) => (float[n, m] y)",
        "a = Add(x, b)  s = ReduceSum(a)  y = Sub(a, s)",
    )
    session = anygpu.Session(model, any_device, fallback=False)

    def work(number):
        for turn in range(12):
            rows, columns = 2 + number + turn, 3 + turn * (number + 1)
            x, b = numbers(number, rows, columns), numbers(turn, [1, rows][turn % 2], columns)
            y = session.run({"x": x, "b": b})["y"]
            np.testing.assert_array_equal(y, x + b - (x + b).sum())

    together(work)


def test_pictures_of_many_sizes(device):
    session = copier(device)

    def work(number):
        generator = np.random.default_rng(number)
        for turn in range(6):
            pixels = generator.integers(0, 256, (5 + number, 5 + turn, 3), np.uint8)
            y = session.run({"x": pixels}, outputs={"y": "pixels"})["y"]
            np.testing.assert_array_equal(y, pixels)

    together(work)


def test_bindings_and_runs_in_the_background(device):
    model = parse("(float[99] x, float[99] b) => (float[99] y)", "y = Add(x, b)")
    session, b = anygpu.Session(model, device, fallback=False), numbers(99, 99)
    shared = session.bind({"b": b})

    def work(number):
        target, x = device.empty((99,)), numbers(number, 99)
        own, order = session.bind({"x": x}, outputs={"y": target}), []
        futures = [shared.run_async({"x": x + turn}) for turn in range(8)]
        for turn, future in enumerate(futures):
            own.run({"b": b * turn})
            np.testing.assert_array_equal(target.numpy(), x + b * turn)
            np.testing.assert_array_equal(shared.run({"x": x})["y"], x + b)
            np.testing.assert_array_equal(future.result()["y"], x + turn + b)
            order.append(all(each.done() for each in futures[:turn]))
        assert all(order)

    together(work)


def test_a_bad_index_fails_only_its_own_thread(device):
    model = parse("(float[5] x, int32[99] i) => (float[99] y)", "y = Gather(x, i)")
    session, x = anygpu.Session(model, device, fallback=False), np.arange(5, dtype=np.float32)

    def work(number):
        inputs = {"x": x, "i": np.full(99, number, np.int32)}
        for _ in range(10):
            if number < 5:
                assert (session.run(inputs)["y"] == number).all()
            else:
                with pytest.raises(anygpu.InputError, match="Gather"):
                    session.run(inputs)

    together(work)


def test_sessions_and_programs_come_and_go_on_one_device(device):
    """Pairs of threads have equal weights, which share memory."""

    def work(number):
        weight, x = numbers(number // 2, 99), numbers(number + 9, 99)
        for turns in range(1, 4):
            session = anygpu.Session(COUNTING, device, fallback=False)
            assert (session.run({"turns": turns, "x": x[:4]})["y"] == x[:4] + turns).all()
            graph = anygpu.Graph()
            program = device.compile(graph, {"y": graph.input("x", (99,)) * graph.constant(weight)})
            np.testing.assert_array_equal(program(x=x)["y"], x * weight)

    together(work)


def test_one_graph_is_compiled_by_many(device):
    graph, x = anygpu.Graph(), numbers(0, 7, 33)
    value = graph.input("x", ("rows", 33))
    outputs = {"y": value - ops.reduce_sum(value)}
    for y in together(lambda _: device.compile(graph, outputs)(x=x)["y"]):
        np.testing.assert_array_equal(y, x - x.sum())


def test_threads_may_be_the_first_to_import_anygpu_and_to_open_a_device():
    program = """
        import sys, threading, anygpu
        sys.setswitchinterval(1e-5)
        names = ["Session", "ops", "Kernel", "Device", "ImageFormat", "State", "Graph", "devices"]
        start, queues = threading.Barrier(len(names)), set()

        def work(name):
            start.wait()
            getattr(anygpu, name)
            queues.add(anygpu.Device(DEVICE)._queue)

        threads = [threading.Thread(target=work, args=[name]) for name in names]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
        print(len(queues))
    """
    assert programs.run(program) == (0, "1\n", "")
