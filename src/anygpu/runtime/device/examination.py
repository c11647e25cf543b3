"""What a device's first use finds out: whether it works, with which features, and how fast."""

import json
from collections.abc import Callable, Collection
from typing import NamedTuple, TypeAlias

from anygpu.backends import cache
from anygpu.backends.base import Feature
from anygpu.errors import CancelledError, DeviceLostError, MissingShader, OutOfMemoryError
from anygpu.runtime.device.calibration import Speeds, calibrate
from anygpu.runtime.device.self_test import Stalled, self_test
from anygpu.runtime.device.trust import Trust
from anygpu.runtime.queue import Queue

Gpu: TypeAlias = tuple[Queue, Trust]
Open: TypeAlias = Callable[[frozenset[Feature]], Gpu]  # without these features

# Those that the self-test covers, each after all that it needs.
_TESTED = (
    *(Feature.INT64, Feature.DEVICE_ADDRESSES, Feature.INT8, Feature.INT16, Feature.FLOAT16),
    *(Feature.SUBGROUPS, Feature.FLOAT64, Feature.MAPPED_DEVICE_MEMORY),
)
# After these, a second try with fewer features would prove nothing.
_NOT_OF_A_FEATURE = (CancelledError, DeviceLostError, MissingShader, OutOfMemoryError, Stalled)


class Verdict(NamedTuple):
    fault: str = ""  # why the device cannot be used at all
    broken: frozenset[Feature] = frozenset()
    speeds: Speeds | None = None

    def store(self, key: str) -> None:
        fields = [self.fault, sorted(self.broken), self.speeds]
        cache.store("verdicts", key, json.dumps(fields).encode())

    @classmethod
    def load(cls, key: str) -> "Verdict | None":
        if (stored := cache.load("verdicts", key)) is None:
            return None
        fault, broken, speeds = json.loads(stored)
        return cls(fault, frozenset(map(Feature, broken)), speeds and Speeds(*speeds))


def _passes(queue: Queue) -> bool:
    try:
        return not self_test(queue)
    except _NOT_OF_A_FEATURE:
        raise
    except Exception:
        return False


def _broken_features(open: Open, offered: Collection[Feature]) -> frozenset[Feature]:
    """The device works without any of them. They are added in turn, and stay if it still does."""
    unused = frozenset(offered)
    for feature in offered:
        queue, _ = open(unused - {feature})
        if _passes(queue):
            unused -= {feature}
        queue.backend.close()
    return unused


def examine(open: Open) -> tuple[Verdict, Gpu]:
    """Also gives the device, as it was last opened. Errors of the floor's test are raised."""
    queue, _ = gpu = open(frozenset())
    broken: frozenset[Feature] = frozenset()
    if not _passes(queue):
        offered = [x for x in _TESTED if x in queue.backend.capabilities.features]
        queue.backend.close()
        queue, _ = gpu = open(frozenset(offered))
        if fault := self_test(queue):
            return Verdict(fault), gpu
        queue.backend.close()
        queue, _ = gpu = open(broken := _broken_features(open, offered))
    # A software driver has no watchdog, and its speed is whatever other programs leave it.
    speeds = None if queue.backend.info.kind == "software" else calibrate(queue)
    return Verdict("", broken, speeds), gpu
