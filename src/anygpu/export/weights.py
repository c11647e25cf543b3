"""The file of an exported model's weights: a header, and then each source with no gaps.

The header is eight bytes of magic, and four little-endian uint64: the format's version, the file's
size, and two that identify its contents. The model's C says where each source lies, and has its
checksum.
"""

import hashlib
import struct
from typing import IO

import numpy as np

from anygpu.ir.dtypes import Array

MAGIC, VERSION = "anygpu-w", 1
_HEADER = struct.Struct("<8s2Q16s")
_CHUNK = 1 << 22


def checksum(data: Array) -> tuple[int, int]:
    """As `agpu_checksum` has it."""
    plain = weighted = 0
    for start in range(0, data.size, _CHUNK):
        chunk = data[start : start + _CHUNK]
        sums = np.pad(chunk, (0, -chunk.size % 4)).view("<u4").cumsum(dtype=np.uint64)
        weighted += plain * sums.size + int(sums.sum())
        plain += int(sums[-1])
    return plain % 2**64, weighted % 2**64


class WeightsFile:
    def __init__(self) -> None:
        self._parts: list[Array] = []
        self._identity = hashlib.sha256()
        self.size = _HEADER.size

    def add(self, data: Array, digest: bytes) -> int:
        """Gives its offset."""
        self._parts.append(data)
        self._identity.update(digest)
        self.size += data.size
        return self.size - data.size

    @property
    def identity(self) -> tuple[int, ...]:
        return struct.unpack_from("<2Q", self._identity.digest())

    def write(self, file: IO[bytes]) -> None:
        file.write(_HEADER.pack(MAGIC.encode(), VERSION, self.size, self._identity.digest()))
        for part in self._parts:
            file.write(part.data)
