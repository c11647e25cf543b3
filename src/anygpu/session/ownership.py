"""Makes sure that each output of a run is memory of its own.

A program writes new memory, but a loop, a branch or a CPU call may pass on what it was given.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from anygpu.runtime.tensor import Tensor


class Owners:
    def __init__(self, held: Iterable[Any]) -> None:
        """`held` is what the caller has already."""
        self._taken: dict[int, Any] = {}  # it keeps each alive, or its id could be reused
        for value in held:
            items = value if isinstance(value, list | tuple) else ()
            self._taken |= {id(x): x for x in (value, *items)}

    def own(self, value: Any) -> Any:
        """The value, or a copy on the host if anything else may share its memory."""
        is_taken = id(value) in self._taken
        self._taken[id(value)] = value
        if isinstance(value, list):
            return [self.own(item) for item in value]
        if isinstance(value, np.ndarray) and (is_taken or not value.flags.owndata):
            return np.array(value, order="C")
        if is_taken and isinstance(value, Tensor):
            return value.numpy()
        return value.copy() if is_taken and isinstance(value, dict) else value
