"""How much memory a backend may take from its driver."""

from typing import NamedTuple

from anygpu.backends import gaps
from anygpu.errors import OutOfMemoryError

_FEWEST_BLOCKS = 16  # within a limit, so that little of it lies idle in them


class MemoryLimit(NamedTuple):
    bytes: int | None = None

    def block_size(self, size: int, alike: int, held: int, *, exact: bool) -> int:
        """For a buffer of `size`, when blocks of its kind have `alike` bytes, and all `held`."""
        block = size if exact else gaps.block_size(size, alike)
        if self.bytes is None:
            return block
        if held + size > self.bytes:
            raise OutOfMemoryError(
                f"out of memory: {size:,} more bytes are needed, and {held:,} of the memory limit "
                f"of {self.bytes:,} are in use"
            )
        most = gaps.aligned(self.bytes // _FEWEST_BLOCKS)
        return max(size, min(block, most)) if held + min(block, most) <= self.bytes else size
