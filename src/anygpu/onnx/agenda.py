"""The tasks that earlier stages have left over.

A model may have a stage for every few nodes. So a stage does not look at all that remains, but only
at the tasks that read something new.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from anygpu.onnx.tasks import Operand, Task

# A task's number in the model, followed by its numbers within the branches that took its place.
_Place = tuple[int, ...]


class Agenda(NamedTuple):
    tasks: Sequence[Task]  # also those that are done
    readers: Mapping[Operand, Sequence[int]]
    due: Mapping[_Place, Task]  # those that the next stage starts from
    unread: Mapping[Operand, int]  # how many of them still read each value, if it may be at hand
    left: int  # of `tasks`

    @classmethod
    def of(cls, tasks: Sequence[Task]) -> "Agenda":
        readers: dict[Operand, list[int]] = defaultdict(list)
        for number, task in enumerate(tasks):
            for key in task.reads:
                readers[key].append(number)
        due: dict[_Place, Task] = {(number,): task for number, task in enumerate(tasks)}
        unread = {key: len(numbers) for key, numbers in readers.items()}
        return cls(tasks, dict(readers), due, unread, len(tasks))

    @property
    def is_empty(self) -> bool:
        return not self.left and not self.due

    def needed(self) -> list[Operand]:
        """Among them are all the values at hand that a remaining task reads."""
        return [*(key for task in self.due.values() for key in task.reads), *self.unread]


class Round:
    """One stage's way through an agenda. A task that it yields is done unless it is told else."""

    def __init__(self, agenda: Agenda) -> None:
        self._agenda, self._met = agenda, dict(agenda.due)
        self._heap = sorted(agenda.due)
        self._place: _Place = ()
        self._read: Counter[Operand] = Counter()
        self._repeated: set[_Place] = set()
        self.deferred: dict[_Place, Task] = {}
        self.finished = 0

    def __iter__(self) -> Iterator[Task]:
        tasks, readers = self._agenda.tasks, self._agenda.readers
        while self._heap:
            self._place = place = heapq.heappop(self._heap)
            yield self._met[place]
            if place in self.deferred:
                continue
            if len(place) == 1:
                self.finished += 1
                self._read.update(tasks[place[0]].reads)
            for key in self._met[place].writes:
                for number in readers.get(key, ()):
                    self._meet((number,), tasks[number])

    def _meet(self, place: _Place, task: Task) -> None:
        if place not in self._met:
            self._met[place] = task
            heapq.heappush(self._heap, place)

    def replace(self, tasks: Sequence[Task]) -> None:
        """These, if there are any, take the place of the current task."""
        for number, task in enumerate(tasks):
            self._meet((*self._place, number), task)

    def wait(self, task: Task) -> None:
        """The current task lacks a value that it reads."""
        self.deferred[self._place] = task

    def repeat(self, task: Task) -> None:
        """The current task comes again in the next stage, in this form."""
        self.wait(task)
        self._repeated.add(self._place)

    def rest(
        self, given: Iterable[Operand], made: Iterable[Operand], following: Collection[Operand]
    ) -> Agenda:
        """Given the values that the stage got and made, and those that are made right after it."""
        agenda = self._agenda
        due = {
            place: task
            for place, task in self.deferred.items()
            if len(place) > 1 or place in self._repeated or any(x in following for x in task.reads)
        }
        counts = {key: len(agenda.readers.get(key, ())) for key in (*made, *following)}
        counts |= {key: agenda.unread.get(key, 0) for key in given}
        unread = {key: n - self._read[key] for key, n in counts.items() if n > self._read[key]}
        return agenda._replace(due=due, unread=unread, left=agenda.left - self.finished)
