"""The loader of the vector product's weights, in whichever order and encoding they are stored."""

from collections.abc import Sequence
from typing import NamedTuple

from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Index, Shape
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.dequantise import ONE, ZERO, affine_terms, dequantised
from anygpu.kernels.codegen.prefetch import Prefetcher
from anygpu.kernels.codegen.reader import widest_run
from anygpu.kernels.problem import Problem
from anygpu.ops import views

UNIT_BYTES = 16
_LONGEST_RUN = 32  # codes of four bits in a unit
_WIDEST_RUN = 16


class Run(NamedTuple):
    """The block of weights that one load gives. If it has both, pairs of depths are innermost."""

    depths: int
    columns: int

    @property
    def pair(self) -> int:
        return 2 if min(self) > 1 else 1

    def place(self, reader: Prefetcher, weights: Value) -> Shape:
        *batch, depth, columns = weights.shape
        high, across, low = reader.digits(self.depths // self.pair, self.columns, self.pair)
        return (
            *sizes.unravel(Index("batch", sizes.product(batch)), tuple(batch)),
            Index("depth", depth // self.depths) * self.depths + high * self.pair + low,
            Index("column", sizes.ceil_divide(columns, self.columns)) * self.columns + across,
        )


FRAGMENT_RUN = Run(4, 2)


class Storage(NamedTuple):
    run: Run
    bytes: int  # that a run takes
    quantised: bool


def _storage(problem: Problem, weights: Value, run: Run) -> Storage:
    """How the largest tensor behind `weights` would load in such runs: no bytes if scattered."""
    trial = Prefetcher(Builder(problem), run.depths * run.columns)
    trial.read(weights, run.place(trial, weights))
    largest = max(
        trial.stretches,
        key=lambda x: (problem.guards.example(sizes.product(x.shape)) or 0) * x.dtype.itemsize,
        default=None,
    )
    if largest is None:
        return Storage(run, 0, False)
    moved = trial.stretches[largest] * largest.dtype.itemsize
    return Storage(run, moved, largest.dtype in dtypes.INTEGERS)


def _has_whole_pairs(weights: Value) -> bool:
    """Whether a last, odd column has a neighbour that is safe to read."""
    if weights.op is views.SLICE and weights.attrs["starts"][-1] == 0:
        weights = weights.inputs[0] if weights.attrs["steps"][-1] == 1 else weights
    return sizes.is_multiple(weights.shape[-1], 2)


def storage_of(problem: Problem, weights: Sequence[Value]) -> Storage:
    """The run that fills most of a unit, for weights that are all stored like the first."""
    *_, depth, columns = weights[0].shape
    runs = [Run(widest_run(depth, _LONGEST_RUN), 1), Run(1, widest_run(columns, _WIDEST_RUN))]
    if sizes.is_multiple(depth, 2 * FRAGMENT_RUN.depths) and all(map(_has_whole_pairs, weights)):
        runs.append(FRAGMENT_RUN)

    best = Storage(Run(1, 1), 0, False)
    for run in runs:
        found = _storage(problem, weights[0], run)
        excess = min(max(found.bytes // UNIT_BYTES, 1), max(run))
        if max(run) > 1 and found.bytes > best.bytes:
            run = Run(*(max(size // excess, 1) for size in run))
            best = Storage(run, found.bytes // excess, found.quantised)
        if best.bytes >= UNIT_BYTES:
            break
    return best


def generate_weights(builder: Builder, weights: Sequence[Value], run: Run) -> None:
    """Declare `load_b` and `use_b`. A weight is `(codes - zero) * scale`."""
    count = run.depths * run.columns
    reader, affine = Prefetcher(builder, count), False
    index = run.place(reader, weights[0])
    for number, value in enumerate(weights):
        scale, zero, code = affine_terms(reader, value, index)
        if run.depths == 1 or scale.varying or zero.varying:
            code = dequantised(scale, zero, code)
            scale, zero = ONE, ZERO
        affine |= (scale, zero) != (ONE, ZERO)
        reader.write_lanes(f"codes[{number}]", code)
        reader.after += [f"zero[{number}] = {zero.code};", f"scale[{number}] = {scale.code};"]

    each = f"[{len(weights)}]"
    results = f"out float codes{each}[{count}], out float zero{each}, out float scale{each}"
    reader.finish_halves("b", "int batch, int depth, int column", results)
    builder.define(RUN_K=run.depths, RUN_N=run.columns, PAIR=run.pair, AFFINE=affine)
