"""A cell is one contender on one workload. `load` and `finish` run in its worker."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks import measure
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.isolation import summary
from benchmarks.measure import Measurement, Pending
from benchmarks.prepare import Files
from benchmarks.results import Result
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Cell:
    workload: Workload
    contender: str
    device: str
    folder: Path

    @property
    def files(self) -> Files:
        return measure.files_of(self.workload, self.folder)

    def blank(self, note: str) -> Result:
        return Result(self.workload.name, self.contender, note=note)


_pending: dict[Cell, Pending] = {}


def load(cell: Cell) -> Result | None:
    """Do all that needs no quiet machine, and return the result if that was everything."""
    try:
        contender = _open(cell.contender, cell.device)
    except Exception as error:
        return cell.blank(f"unavailable: {summary(error)}")
    outcome = getattr(measure, cell.workload.measure)(contender, cell.workload, cell.folder)
    if isinstance(outcome, Measurement):
        return _result(cell, outcome)
    _pending[cell] = outcome
    return None


def finish(cell: Cell) -> Result:
    # Another cell's failure may have ended the process that had loaded this one.
    if cell not in _pending and (result := load(cell)):
        return result
    return _result(cell, _pending[cell]())


@cache
def _open(name: str, device: str) -> Contender:
    return CONTENDERS[name].open(device)


def _result(cell: Cell, found: Measurement) -> Result:
    details = _open(cell.contender, cell.device).describe() | found.details
    name = cell.workload.name
    return Result(name, cell.contender, found.timing, found.error, found.note, details)
