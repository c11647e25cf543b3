"""Which kernels can compute an operation: meta-commands first, then portable ones."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from anygpu.ir.graph import Graph, Kind, Op, Value
from anygpu.kernels.problem import Launch, Problem


class Candidate(NamedTuple):
    """One way to solve a problem. `variant` tells it from the others of its implementation."""

    variant: str
    build: Callable[[], list[Launch]]
    any_size: bool = False  # whether `build` gives the same shaders whatever the examples are
    registers: int = 0  # an estimate of a thread's; where it spills, fewer are tried first
    tested_as: str | None = None  # another variant, whose test on a device stands for this one's


Offer = Callable[[Problem], Iterator[Candidate]]
Sample = Callable[[Graph], list[Value]]


@dataclass(frozen=True)
class Implementation:
    name: str
    offer: Offer  # yields its candidates, best first, or none if it does not apply
    priority: int
    epilogue: bool  # whether it can pass each element of its result through an epilogue
    sample: Sample | None = None  # a meta-command's test: a device must get these values right
    race: Sample | None = None  # and it must compute these faster than the portable kernels do

    # It assumes what no driver promises, so failing its test deserves no warning.
    speculative: bool = False
    custom: bool = False  # it is the user's, and may change at any time

    @property
    def metacommand(self) -> bool:
        return self.sample is not None


Variant = tuple[Implementation, str]

# The key None stands for every pointwise operation and view.
_IMPLEMENTATIONS: dict[Op | None, list[Implementation]] = defaultdict(list)


def _register(
    ops: tuple[Op | None, ...], priority: int, epilogue: bool, **test: Any
) -> Callable[[Offer], Offer]:
    def register(offer: Offer) -> Offer:
        implementation = Implementation(offer.__name__, offer, priority, epilogue, **test)
        for op in ops:
            _IMPLEMENTATIONS[op].append(implementation)
            _IMPLEMENTATIONS[op].sort(
                key=lambda item: (-item.priority, not item.metacommand, item.name)
            )
        return offer

    return register


def kernel(*ops: Op | None, priority: int = 0, epilogue: bool = True) -> Callable[[Offer], Offer]:
    """Register a portable kernel, which needs only the floor of capabilities.

    A `priority` puts a kernel for a special case before the general ones, meta-commands included.
    """
    return _register(ops, priority, epilogue)


def metacommand(
    *ops: Op,
    sample: Sample,
    race: Sample | None = None,
    priority: int = 0,
    speculative: bool = False,
) -> Callable[[Offer], Offer]:
    """Register a faster kernel that only some devices can run.

    Before a device first uses it, each variant that is chosen must get `sample` right, and it must
    beat the portable kernels on `race`, a problem that fills a GPU.
    """
    return _register(ops, priority, True, sample=sample, race=race, speculative=speculative)


@functools.cache
def _all() -> dict[Op | None, list[Implementation]]:
    import anygpu.kernels.families  # noqa: F401

    return _IMPLEMENTATIONS


def named(name: str) -> Implementation:
    return next(x for listed in _all().values() for x in listed if x.name == name)


def implementations(op: Op) -> list[Implementation]:
    return _all().get(op if op.kind is Kind.KERNEL else None, [])
