"""Refuses the sizes at which a kernel's 32-bit indices would overflow."""

from collections.abc import Iterable, Iterator, Sequence

from anygpu.compiler.plan import Area, Step
from anygpu.errors import TooLarge
from anygpu.ir import sizes
from anygpu.ir.sizes import Size

# Kernels count a little past the end of a tensor.
MOST_ELEMENTS = 2**31 - 2**16


def _counts_of(step: Step) -> Iterator[Size]:
    for (tensor, _), region in zip(step.launch.slots, step.regions, strict=True):
        yield sizes.product(tensor.shape)
        if region.area in (Area.INPUT, Area.OUTPUT):  # a caller's strides may leave gaps
            yield tensor.extent()
    yield from step.launch.counts


def _refusal(count: int, step: Step) -> TooLarge:
    where = f"node {step.info.nodes[-1]!r}: " if step.info.nodes else ""
    return TooLarge(
        f"{where}a tensor of {count:,} elements is too large: the limit is {MOST_ELEMENTS:,}"
    )


class Counts:
    """What the indices of a plan run up to. Raises TooLarge if a fixed one is beyond the limit."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self._steps: dict[Size, Step] = {}  # the first that has each
        for step in steps:
            for count in _counts_of(step):
                if not isinstance(count, int):
                    self._steps.setdefault(count, step)
                elif count > MOST_ELEMENTS:
                    raise _refusal(count, step)
        self.symbolic = list(self._steps)

    def check(self, values: Sequence[int]) -> None:
        """Those of the symbolic counts."""
        if values and (largest := max(values)) > MOST_ELEMENTS:
            raise _refusal(largest, self._steps[self.symbolic[values.index(largest)]])
