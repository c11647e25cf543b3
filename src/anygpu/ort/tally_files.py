"""Adds up the tallies of a program's processes, each of which keeps its own in a file."""

import json
import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from anygpu.ort.tally import TALLY, Tally

_SUFFIX = ".ort"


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
