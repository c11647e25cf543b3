"""Spreads tasks over processes, any of which may die."""

import collections
import multiprocessing
import sys
import time
from multiprocessing.connection import wait

# A forked worker starts with the suite imported. The parent never opens the device.
_CONTEXT = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
_MOST_TASKS = 20  # of one worker, whose plans would otherwise fill gigabytes


class Died(Exception):
    pass


def _serve(function, pipe):
    while True:
        pipe.send(function(pipe.recv()))


class _Worker:
    def __init__(self, function):
        self.pipe, theirs = _CONTEXT.Pipe()
        self.process = _CONTEXT.Process(target=_serve, args=(function, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.tasks = 0

    def stop(self):
        self.process.kill()
        self.process.join()


def spread(function, tasks, jobs, deadline=None):
    """Yield each task with its result or `Died`, until `time.monotonic` reaches `deadline`."""
    waiting, idle, busy = collections.deque(tasks), [], {}
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                worker = idle.pop() if idle else _Worker(function)
                busy[worker.pipe] = worker, waiting[0]
                worker.pipe.send(waiting.popleft())
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                return
            for pipe in wait(list(busy), left):
                worker, task = busy.pop(pipe)
                try:
                    result = pipe.recv()
                    worker.tasks += 1
                    if worker.tasks < _MOST_TASKS:
                        idle.append(worker)
                    else:
                        worker.stop()
                except (EOFError, ConnectionError):
                    worker.process.join()
                    result = Died(f"its process ended with status {worker.process.exitcode}")
                yield task, result
    finally:
        for worker in idle + [worker for worker, _ in busy.values()]:
            worker.stop()
