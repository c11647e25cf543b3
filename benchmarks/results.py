"""A cell's result, and the JSON file that holds them all."""

import json
import math
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.models import TOLERANCE
from benchmarks.prepare import write_whole
from benchmarks.timing import Timing

FORMAT_VERSION = 2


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
    def wrong(self) -> bool:
        return self.error is not None and not self.error < TOLERANCE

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
