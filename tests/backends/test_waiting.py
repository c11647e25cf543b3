"""When a wait polls and when it sleeps, on a clock that only calls move."""

import math

import pytest

import anygpu
from anygpu import activity
from anygpu.backends import waiting
from anygpu.backends.waiting import Pace, Waiter

POLL, WAKING, MS = 1e-5, 8e-4, 1e-3


class Gpu:
    """It stands for the module `time` as well. Its driver is as slow to wake as NVIDIA's."""

    def __init__(self, polls, has_sleep):
        self.now = self.end = 0.0
        self.ticket = self.polls = self.sleeps = 0
        self.waiter = Waiter(self.completed, self.block if has_sleep else None, polls=polls)

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        assert seconds > 0
        self.now, self.sleeps = self.now + seconds, self.sleeps + 1

    def block(self, ticket, seconds):
        self.sleep(max(min(seconds, self.end - self.now), 0) + WAKING)

    def completed(self):
        self.now, self.polls = self.now + POLL, self.polls + 1
        return self.ticket - (self.now < self.end)

    def submit(self, seconds, pace):
        self.ticket, self.end, self.polls, self.sleeps = self.ticket + 1, self.now + seconds, 0, 0
        self.waiter.submitted(self.ticket, pace)

    def run(self, seconds, pace):
        """How long after the work the wait ended."""
        self.submit(seconds, pace)
        self.waiter.wait(self.ticket)
        assert self.now >= self.end
        return self.now - self.end


@pytest.fixture
def make(monkeypatch):
    def made(polls=True, has_sleep=True):
        monkeypatch.setattr(waiting, "time", gpu := Gpu(polls, has_sleep))
        return gpu

    return made


@pytest.mark.parametrize("has_sleep", [True, False])
@pytest.mark.parametrize("seconds", [0.05 * MS, 1 * MS, 3.5 * MS])
def test_a_short_wait_never_sleeps(make, seconds, has_sleep):
    gpu, pace = make(has_sleep=has_sleep), Pace()
    for _ in range(3):
        assert gpu.run(seconds, pace) <= POLL * 1.01
        assert gpu.sleeps == 0


@pytest.mark.parametrize("seconds", [5 * MS, 8 * MS, 30 * MS, 500 * MS])
def test_a_loop_of_long_waits_sleeps_and_still_ends_on_time(make, seconds):
    gpu, pace = make(), Pace()
    gpu.run(seconds, pace)
    assert gpu.polls * POLL < 4.2 * MS
    for _ in range(5):
        assert gpu.run(seconds, pace) <= POLL * 1.01
        assert gpu.polls * POLL < 1.4 * MS
        assert 1 <= gpu.sleeps <= math.ceil(seconds / (50 * MS))


def test_long_work_does_not_slow_the_short_work_between(make):
    gpu, long, short = make(), Pace(), Pace()
    for _ in range(3):
        gpu.run(20 * MS, long)
        gpu.run(1 * MS, short)
        assert gpu.sleeps == 0


def test_one_slow_run_costs_one_slow_waking(make):
    gpu, pace = make(), Pace()
    gpu.run(100 * MS, pace)
    assert gpu.run(3 * MS, pace) <= WAKING + POLL * 1.01
    gpu.run(3 * MS, pace)
    assert gpu.sleeps == 0


def test_waiting_again_for_ended_work_keeps_the_pace(make):
    gpu, pace = make(), Pace()
    gpu.run(8 * MS, pace)
    gpu.now += 1
    gpu.waiter.wait(gpu.ticket)
    assert pace.seconds == pytest.approx(8 * MS, abs=1 * MS)


@pytest.mark.parametrize("has_sleep", [True, False])
@pytest.mark.parametrize("seconds", [0.1 * MS, 8 * MS])
def test_low_priority_asks_once_after_each_sleep(make, seconds, has_sleep):
    gpu, pace = make(polls=False, has_sleep=has_sleep), Pace()
    for _ in range(2):
        gpu.run(seconds, pace)
        assert gpu.polls == gpu.sleeps + 1 <= (2 if has_sleep else 40)


def test_naps_grow_with_the_wait(make):
    gpu = make(has_sleep=False)
    assert gpu.run(1.0, Pace()) <= 1.0 / 16
    assert gpu.sleeps < 100


def test_waits_that_time_out_poll_only_once_between_them(make):
    gpu, waits = make(), 0
    gpu.submit(1.0, Pace())
    while gpu.now < gpu.end:
        before, waits = gpu.now, waits + 1
        gpu.waiter.wait(gpu.ticket, 2 * MS)
        assert gpu.now - before <= 2 * MS + WAKING + 3 * POLL
    assert gpu.polls < 4 * MS / POLL + 3 * waits


@pytest.mark.parametrize("timeout", [0, -1, math.nan])
def test_no_time_means_one_look(make, timeout):
    gpu = make()
    gpu.submit(1.0, Pace())
    gpu.waiter.wait(gpu.ticket, timeout)
    assert (gpu.polls, gpu.sleeps) == (1, 0)


@pytest.mark.parametrize("has_sleep", [True, False])
def test_a_wait_is_cancelled_between_sleeps(make, has_sleep):
    gpu = make(has_sleep=has_sleep)
    with pytest.raises(anygpu.CancelledError), activity.cancelled_by(lambda: gpu.now > 1):
        gpu.run(60.0, Pace())
    assert gpu.now < 1.06
