"""The tests that a device must pass before it runs a profile: its own, and its meta-commands'.

They are those of `runtime.device`, with numbers that repeat, so that they compress to little.
"""

import contextlib
import functools
import hashlib
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from anygpu.backends.base import Capabilities
from anygpu.compiler.options import Options
from anygpu.export import planning
from anygpu.export.explore import Traced, block_of
from anygpu.export.planning import Planned
from anygpu.export.points import Points
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array, native
from anygpu.ir.graph import Graph, Value
from anygpu.ir.sizes import Symbol
from anygpu.kernels.registry import Implementation, Sample, Variant
from anygpu.module.function import Extent
from anygpu.module.module import Block
from anygpu.runtime.device import self_test, trust
from anygpu.runtime.program import NumpyProgram
from anygpu.runtime.queue import as_bytes

_PERIOD = 509  # a prime, so that no two rows of a tile are alike
_MOST_COMPARED = 1024  # elements of an output


class Expected(NamedTuple):
    output: str
    stride: int
    bounds: Array  # [elements, 2]


class Run(NamedTuple):
    block: Block
    traced: Traced
    planned: Planned


class Test(NamedTuple):
    name: str
    run: Run
    expected: list[Expected]
    rival: Run | None = None


def _repeating(array: Array) -> Array:
    return np.resize(array.ravel()[:_PERIOD], array.shape)


class _Sample(Graph, contextlib.AbstractContextManager[None]):
    """It is also the files of its own constants, so that the GPU packs them."""

    def __init__(self, build: Callable[[Graph], Mapping[str, Value]]) -> None:
        super().__init__()
        self._arrays: list[Array] = []
        self._is_built = False
        self.outputs, self._is_built = build(self), True

    def constant(self, array: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        data = native(array, dtype)
        if not self._is_built and data.size > _PERIOD:
            self._arrays.append(data := _repeating(data))
        return super().constant(data)

    def __enter__(self) -> None:
        """Its arrays never change."""

    def __exit__(self, *_: object) -> None:
        """Nor have they meanwhile."""

    def read(self, extent: Extent) -> Array:
        return as_bytes(self._arrays[int(extent.file)])

    def locate(self, array: Array) -> Extent | None:
        numbers = (n for n, x in enumerate(self._arrays) if x is array)
        return next((Extent(f"{number}", 0, array.nbytes) for number in numbers), None)

    def digest(self, extent: Extent) -> bytes:
        return hashlib.sha256(self.read(extent).data).digest()


def _ordered(array: Array) -> Array:
    """Bits as integers that are in the order of the floats which they may be."""
    bits = array.view(f"i{array.itemsize}")
    return np.where(bits < 0, -(bits & np.iinfo(bits.dtype).max), bits).astype(np.int64)


def _expected(name: str, right: Array, margin: ArrayLike) -> Expected:
    """Integers, and floats that have no margin, must be exact."""
    stride, ends = right.size // _MOST_COMPARED | 1, [right, right]
    if right.dtype in dtypes.FLOATS and np.any(margin):
        wide = right.astype(np.float64)
        ends = [(wide + side * np.asarray(margin)).astype(right.dtype) for side in (-1, 1)]
    return Expected(name, stride, np.stack([_ordered(x.ravel())[::stride] for x in ends], axis=1))


class _Case:
    def __init__(
        self,
        build: Callable[[Graph], Mapping[str, Value]],
        inputs: Mapping[str, Array] | None = None,
    ) -> None:
        self._sample = sample = _Sample(build)
        random = np.random.default_rng(0)
        self._inputs = {
            name: inputs[name] if inputs else _repeating(trust.random_input(x, random))
            for name, x in sample.inputs.items()
        }

    @functools.cached_property
    def right(self) -> dict[str, Array]:
        results = NumpyProgram(self._sample, self._sample.outputs, {}).run(self._inputs)
        return {name: np.asarray(x) for name, x in results.items()}

    def run(
        self, device: Capabilities, options: Options, trusted: Implementation | None = None
    ) -> Run:
        sample = self._sample
        sides = (
            x
            for k, y in sample.inputs.items()
            for x in zip(y.shape, self._inputs[k].shape, strict=True)
        )
        points = Points({size: np.array([n]) for size, n in sides if isinstance(size, Symbol)}, 1)
        block, traced = block_of(sample, sample.outputs, points)
        traced.constants |= self._inputs.items()
        planned = planning.planned(
            traced, sample, device, options, 1, trusts=functools.partial(operator.is_, trusted)
        )
        planned.private.clear()
        return Run(block, traced, planned)


@functools.cache
def _own_case(build: Callable[[Graph], dict[str, Value]]) -> _Case:
    return _Case(build, self_test.sample_inputs(0))


@functools.cache
def _case_of(sample: Sample) -> _Case:
    return _Case(lambda graph: {f"result {n}": x for n, x in enumerate(sample(graph))})


def tests(device: Capabilities, variants: Collection[Variant]) -> Iterator[Test]:
    for case in map(_own_case, self_test.samples(device)):
        shares = {k: self_test.TOLERANCES.get(x.dtype.name) for k, x in case.right.items()}
        expected = [
            _expected(k, x, abs(x) * y if (y := shares[k]) else 0) for k, x in case.right.items()
        ]
        yield Test("its basic kernels", case.run(device, self_test.OPTIONS), expected)
    ordered = sorted(variants, key=lambda variant: (variant[0].name, variant[1]))
    for kernel, variant in ordered:
        assert kernel.sample is not None
        case, name = _case_of(kernel.sample), f"{kernel.name} {variant}"
        expected = [
            _expected(k, x, trust.TOLERANCE * float(abs(x).max())) for k, x in case.right.items()
        ]
        yield Test(name, case.run(device, Options(prefer=name), kernel), expected)
    for kernel in dict.fromkeys(kernel for kernel, _ in ordered):
        if kernel.race is not None:
            case = _case_of(kernel.race)
            rival = case.run(device, Options(metacommands=False))
            yield Test(f"{kernel.name}'s speed", case.run(device, Options(), kernel), [], rival)
