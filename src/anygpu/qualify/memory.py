"""The most memory that this process has had resident."""

import ctypes
import re
import sys
from pathlib import Path


class _ProcessMemoryCounters(ctypes.Structure):
    _fields_ = (
        ("cb", ctypes.c_uint32),
        ("PageFaultCount", ctypes.c_uint32),
        ("PeakWorkingSetSize", ctypes.c_size_t),
        ("others", ctypes.c_size_t * 7),
    )


def peak_bytes() -> int | None:
    if sys.platform == "win32":
        counters = _ProcessMemoryCounters(cb=ctypes.sizeof(_ProcessMemoryCounters))
        this_process = ctypes.c_void_p(-1)
        query = ctypes.WinDLL("kernel32").K32GetProcessMemoryInfo
        known = query(this_process, ctypes.byref(counters), counters.cb)
        return int(counters.PeakWorkingSetSize) if known else None
    import resource

    try:
        # On Linux, getrusage starts from the parent's peak.
        found = re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())
    except OSError:
        found = None
    if found:
        return int(found[1]) * 1024
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
