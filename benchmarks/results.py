"""A cell's result, and the JSON file that holds them all."""

import contextlib
import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.contenders import CONTENDERS
from benchmarks.models import QDQ_TOLERANCE, TOLERANCE
from benchmarks.prepare import write_whole
from benchmarks.timing import Timing
from benchmarks.workloads import QDQ

T = TypeVar("T")

FORMAT_VERSION = 2
BEST_CUDA = "best CUDA"
CUDA = [name for name, entry in CONTENDERS.items() if entry.cuda]


@dataclass(frozen=True)
class Result:
    """A measurement, or a blank whose `note` says why there is none."""

    workload: str
    contender: str
    timing: Timing | None = None
    error: float | None = None
    note: str = ""
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def tolerance(self) -> float:
        return QDQ_TOLERANCE if any(x.name == self.workload for x in QDQ) else TOLERANCE

    @property
    def wrong(self) -> bool:
        return self.error is not None and not self.error < self.tolerance

    @property
    def milliseconds(self) -> float | None:
        """The median time, if it may be quoted."""
        return None if self.timing is None or self.wrong else self.timing.median_ms

    def outcome(self) -> str:
        parts = [
            "WRONG RESULT" if self.wrong else "",
            "" if self.timing is None else f"{self.timing.median_ms:.3f} ms",
            "" if self.error is None else f"error {self.error:.1e}",
            self.note,
        ]
        return ", ".join(filter(None, parts)) or "done"


class Figures:
    """Looks up what may be quoted. Raises KeyError for what is missing or was computed wrongly."""

    def __init__(self, results: list[Result]) -> None:
        self._right = {(x.workload, x.contender): x for x in results if not x.wrong}

    def time(self, workload: str, contender: str = "anygpu") -> float:
        """Return milliseconds. `BEST_CUDA` is the least of those that were measured."""
        names = CUDA if contender == BEST_CUDA else [contender]
        found = (self._right.get((workload, name)) for name in names)
        if not (times := [x.timing.median_ms for x in found if x and x.timing]):
            raise KeyError((workload, contender))
        return min(times)

    def ratio(self, workload: str, over: str, under: str) -> float:
        return self.time(workload, over) / self.time(workload, under)

    def detail(self, workload: str, key: str, contender: str = "anygpu") -> Any:
        return self._right[workload, contender].details[key]


def known(figure: Callable[..., T], *arguments: Any) -> T | None:
    """Return a figure, or None if something that it needs is missing."""
    try:
        return figure(*arguments)
    except KeyError:
        return None


def load(*paths: Path) -> list[Result]:
    """Combine runs on one kind of GPU. Of two results for a cell, the later file's is kept."""
    documents = [_document(path) for path in paths]
    if len(gpus := {str(each["hardware"].get("gpu")) for each in documents}) > 1:
        raise ValueError(f"these runs are from different GPUs: {', '.join(sorted(gpus))}")

    def result(wrong: bool, timing: Any, error: float | None, **others: Any) -> Result:
        error = math.inf if wrong and error is None else error
        return Result(timing=timing and Timing(**timing), error=error, **others)

    found = (result(**entry) for document in documents for entry in document["results"])
    return list({(each.workload, each.contender): each for each in found}.values())


def _document(path: Path) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        document = json.loads(path.read_text())
        if isinstance(document, dict) and document.get("version") == FORMAT_VERSION:
            return document
    raise ValueError(f"{path}: expected results in version {FORMAT_VERSION} of the format")


def save(path: Path, results: list[Result], hardware: dict[str, Any]) -> None:
    def entry(result: Result) -> dict[str, Any]:
        # JSON has no infinity.
        error = None if result.error == math.inf else result.error
        return {**asdict(result), "error": error, "wrong": result.wrong}

    document = {
        "version": FORMAT_VERSION,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "hardware": hardware,
        "tolerance": TOLERANCE,
        "results": [entry(result) for result in results],
    }
    write_whole(path, f"{json.dumps(document, indent=2)}\n".encode())
