"""What the provider has done, for `anygpu exec` to report. Each process keeps its own file."""

import json
import os
import tempfile
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_SUFFIX = ".ort"


@dataclass
class Tally:
    sessions: int = 0  # that have run
    devices: set[str] = field(default_factory=set)
    nodes: int = 0  # that the provider took
    declined: Counter[str] = field(default_factory=Counter)  # nodes left to others, by operator
    runs: int = 0  # of groups of nodes
    dispatches: int = 0


TALLY = Tally()


class TallyFile:
    """This process's. It is saved as work is done, since a pool's workers are killed unwarned."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._path: str | None = None
        self._lock = threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_again)

    def _start_again(self) -> None:
        self._path, self._lock = None, threading.Lock()
        vars(TALLY).update(vars(Tally()))

    def save(self) -> None:
        # The folder is gone if this process has outlived the program.
        with self._lock, suppress(OSError):
            if self._path is None:
                descriptor, self._path = tempfile.mkstemp(_SUFFIX, dir=self._folder)
                os.close(descriptor)
            fields = vars(TALLY) | {"devices": list(TALLY.devices)}
            # Counts only grow, so nothing need be cut off, and the file is never seen empty.
            with open(self._path, "r+b") as file:
                file.write(json.dumps(fields).encode())


def total(folder: str) -> Tally:
    tally = Tally()
    for path in Path(folder).glob(f"*{_SUFFIX}"):
        with suppress(json.JSONDecodeError):  # its process was killed before the first save
            part = json.loads(path.read_bytes())
            tally.sessions += part["sessions"]
            tally.devices.update(part["devices"])
            tally.nodes += part["nodes"]
            tally.declined.update(part["declined"])
            tally.runs += part["runs"]
            tally.dispatches += part["dispatches"]
    return tally
