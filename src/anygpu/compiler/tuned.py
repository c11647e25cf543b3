"""The kernels that the tuner has chosen on a device, which last in the disk cache."""

import functools
import json
import threading
from collections.abc import Mapping

from anygpu.backends import cache
from anygpu.backends.base import DeviceInfo
from anygpu.version import __version__


@functools.cache
def kernels_version() -> str:
    """What was measured on other kernels says nothing about these."""
    return cache.key_of(__version__, cache.kernels_key(".slang", ".py"))


class Tuned:
    """A kernel's name for each signature of a problem. One that is not on offer is ignored."""

    def __init__(self, device: DeviceInfo) -> None:
        self._key = cache.key_of(device, kernels_version())
        self._lock = threading.Lock()
        self.known = self._stored()

    def _stored(self) -> dict[str, str]:
        return dict(json.loads(cache.load("tuning", self._key) or b"{}"))

    def add(self, choices: Mapping[str, str]) -> None:
        with self._lock:
            self.known = {**self.known, **self._stored(), **choices}  # other processes tune too
            cache.store("tuning", self._key, json.dumps(self.known).encode())
