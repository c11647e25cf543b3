"""Keeps a forked process off the drivers, whose threads and mappings it does not inherit.

Whatever takes a lock or touches mapped memory checks first, since either could hang or crash there.
"""

import os

from anygpu.errors import DeviceError

REASON = (
    "this process was forked after its parent had loaded a GPU's driver, which does not survive "
    "that; use multiprocessing's start method 'spawn'"
)

has_inherited_driver = False
_has_driver = False
count = 0  # of the processes that have been forked from this one


def note_driver() -> None:
    global _has_driver
    _has_driver = True


def check() -> None:
    if has_inherited_driver:
        raise DeviceError(f"the device cannot be used: {REASON}")


def _after_fork() -> None:
    global has_inherited_driver
    has_inherited_driver = _has_driver


def _count() -> None:
    global count
    count += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_count, after_in_child=_after_fork)
