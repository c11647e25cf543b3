"""The portable kernel for attention with few queries, which splits the work some other way.

Long contexts are split over the keys, and a second pass combines the parts. That pass costs more
than a short context does, which is split only over the heads and the columns of the values.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from anygpu.backends.base import Capabilities
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ir.guards import bucket
from anygpu.ir.sizes import Index, Shape, Size, next_power_of_two
from anygpu.kernels.attention.heads import adjusted, define_softmax, result_of
from anygpu.kernels.codegen.function import Term
from anygpu.kernels.codegen.passes import Pass
from anygpu.kernels.codegen.prefetch import Prefetcher
from anygpu.kernels.codegen.reader import widest_run
from anygpu.kernels.codegen.tiles import HALF_RUN, NUMBER_RUN
from anygpu.kernels.matrix.vector import MOST_ROWS
from anygpu.kernels.problem import Launch, Problem, Stored
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import attend

_THREADS = (128, 256, 512)
_SPLITS = (1, 2, 4, 8, 16, 32)
_STRIPS = (1, 2, 4)
_MOST_SUBGROUPS = 16  # in a workgroup beyond the floor's size; drivers limit their number
_MOST_HEADS = 8  # whose queries and sums a thread holds
_MOST_TURNS = 16  # the loads of keys, and those of values, that it has in flight
_FOR_THE_REST = 48  # registers
_OFFERED = 4  # with a second pass, and as many without

# One core, for the model that ranks the tilings.
_BLOCK_CYCLES = 1500
_GROUP_CYCLES = 500
_SECOND_PASS_CYCLES = 3600
_BYTES_A_CYCLE = 48
_OPERATIONS_A_CYCLE = 100
_THREADS_A_CORE = 512


@dataclass(frozen=True)
class Tiling:
    heads: int  # that a workgroup takes together, since they share their keys and values
    splits: int  # of the keys
    strips: int  # into which the values' columns are cut; each computes the scores anew
    threads: int
    keys: int  # in a block

    def __str__(self) -> str:
        return f"{self.heads}x{self.keys}/{self.splits}x{self.strips}/{self.threads}"


@dataclass(frozen=True)
class _Work:
    rows: int  # the queries of all heads
    lengths: tuple[int, ...]  # typical numbers of keys, and last the greatest
    itemsize: int
    run: int
    lanes: int  # runs in a key
    value_run: int
    value_runs: int

    def value_lanes(self, strips: int) -> int:
        return next_power_of_two(-(-self.value_runs // strips))

    def registers(self, tiling: Tiling) -> int:
        """A thread holds its heads' queries and sums, and its part of a block's keys and values."""
        held = tiling.heads * (self.run + self.value_run)
        loads = ((self.lanes, self.run), (self.value_lanes(tiling.strips), self.value_run))
        for lanes, run in loads:
            held += -(-tiling.keys // (tiling.threads // lanes)) * -(-run * self.itemsize // 4)
        return _FOR_THE_REST + held

    def fits(self, tiling: Tiling, device: Capabilities) -> bool:
        has_room = self.shared_memory(tiling, device.subgroup) <= device.shared_memory
        return has_room and self.registers(tiling) <= device.registers

    def shared_memory(self, tiling: Tiling, subgroup: int) -> int:
        lanes = self.value_lanes(tiling.strips)
        sums = tiling.threads // max(subgroup // lanes, 1) * self.value_run
        scores = self.lanes * (tiling.keys + 4) + tiling.keys
        return 4 * (tiling.heads * (sums + scores + 2) + tiling.threads)

    def cycles(self, tiling: Tiling, length: int, cores: int) -> float:
        """A model of the busiest core's time."""
        heads, keys = tiling.heads, -(-length // tiling.splits)
        groups = -(-self.rows // heads * tiling.splits * tiling.strips // cores)
        lanes = self.value_lanes(tiling.strips)
        elements = self.lanes * self.run + lanes * self.value_run

        a_key = elements * (1 + heads) + (self.lanes + lanes) * (5 + 2 * heads) + 30 * heads
        operations = keys * a_key + tiling.threads * (150 + 40 * heads)
        moved = keys * elements * self.itemsize
        busy = groups * math.hypot(operations / _OPERATIONS_A_CYCLE, moved / _BYTES_A_CYCLE)
        rounds = -(-groups * tiling.threads // _THREADS_A_CORE)
        waiting = rounds * (-(-keys // tiling.keys) * _BLOCK_CYCLES + _GROUP_CYCLES)
        return busy + waiting + (tiling.splits > 1) * (_SECOND_PASS_CYCLES + 20 * tiling.splits)

    def _fitted(
        self, device: Capabilities, heads: int, splits: int, strips: int, threads: int
    ) -> Tiling | None:
        """The tiling with the longest block that is of use and fits."""
        lanes = self.value_lanes(strips)
        widest = max(self.lanes, lanes * heads, device.subgroup)
        allowed = max(Capabilities.threads, min(device.threads, _MOST_SUBGROUPS * device.subgroup))
        if not widest <= threads <= allowed or (strips - 1) * lanes >= self.value_runs:
            return None
        keys = next_power_of_two(max(-(-self.lengths[-1] // splits), 1))
        most = _MOST_TURNS * (threads // max(self.lanes, lanes, 2 * next_power_of_two(heads)))
        while keys:
            tiling = Tiling(heads, splits, strips, threads, keys)
            if keys <= most and self.fits(tiling, device):
                return tiling
            keys //= 2
        return None

    def tilings(self, device: Capabilities, sharing: int) -> list[Tiling]:
        """The best few with a second pass and without, best first."""

        def cycles(tiling: Tiling) -> float:
            return sum(self.cycles(tiling, length, device.cores) for length in self.lengths[:2])

        heads = [count for count in range(1, _MOST_HEADS + 1) if sharing % count == 0]
        choices = itertools.product(heads, _SPLITS, _STRIPS, _THREADS)
        ranked = sorted(filter(None, (self._fitted(device, *x) for x in choices)), key=cycles)
        whole = [tiling for tiling in ranked if tiling.splits == 1]
        split = [tiling for tiling in ranked if tiling.splits > 1 and tiling.strips == 1]
        return sorted(whole[:_OFFERED] + split[:_OFFERED], key=cycles)


def _head_index(batch: Shape, heads: int) -> Shape:
    """The batch index of head number `head` in group number `group` of that many heads."""
    if not batch:
        return ()
    groups = (*batch[:-1], batch[-1] // heads)
    *outer, group = sizes.unravel(Index("group", sizes.product(groups)), groups)
    return (*outer, group * heads + (Index("head", heads) if heads > 1 else 0))


def _heads_sharing(problem: Problem) -> int:
    """How many neighbouring heads have the same keys and values."""

    def is_shared(value: Value, heads: int) -> bool:
        index = _head_index(value.shape[:-2], heads)
        index += (Index("key", value.shape[-2]), Index("column", value.shape[-1]))
        while problem.source(value) is None and value.op.index is not None:
            index, value = value.op.index(value, index), value.inputs[0]
        return all(symbol.name != "head" for at in index for symbol in sizes.variables_of(at))

    _, k, v = problem.anchor.inputs[:3]
    heads = k.shape[-3] if k.rank > 2 and isinstance(k.shape[-3], int) else 1
    divisors = (count for count in range(heads, 1, -1) if heads % count == 0)
    return next((count for count in divisors if is_shared(k, count) and is_shared(v, count)), 1)


_PLACE = "int group, int head, int line, int part"


def _place(reader: Prefetcher, value: Value, heads: int) -> Shape:
    *batch, lines, columns = value.shape
    column = Index("part", columns // reader.width) * reader.width + reader.lane
    return (*_head_index(tuple(batch), heads), Index("line", lines), column)


def _generate_loaders(builder: Pass, work: _Work, heads: int) -> None:
    q, k, v = builder.problem.anchor.inputs[:3]
    for name, value, run in (("q", q, work.run), ("k", k, work.run), ("v", v, work.value_run)):
        reader = Prefetcher(builder, run)
        reader.write_lanes("values", reader.read(value, _place(reader, value, heads)))
        reader.finish_halves(name, _PLACE, f"out float values[{run}]")

    reader = Prefetcher(builder, 1)
    index = (*_place(reader, q, heads)[:-1], Index("part", k.shape[-2]))
    reader.after.append(f"score = {adjusted(reader, Term('score'), index).code};")
    reader.finish_halves("steps", _PLACE, "inout float score")


def _generate_epilogue(builder: Pass, run: int, heads: int) -> None:
    reader = Prefetcher(builder, run)
    reader.write_epilogue(_place(reader, builder.problem.anchor, heads), "results")
    reader.finish_halves("epilogue", _PLACE, f"float results[{run}]")


def _begin(problem: Problem, tiling: Tiling) -> Pass:
    builder, (q, k, v) = Pass(problem), problem.anchor.inputs[:3]
    builder.define(SPLITS=tiling.splits)
    define_softmax(builder)
    builder.sizes(QUERIES=q.shape[-2], KEYS=k.shape[-2], COLUMNS=v.shape[-1])
    return builder


def _build(problem: Problem, work: _Work, tiling: Tiling) -> list[Launch]:
    anchor, builder = problem.anchor, _begin(problem, tiling)
    rows: Size = sizes.product(anchor.shape[:-1])
    # For each query and split: the weighted sum of the values, the peak and the sum of the weights.
    parts = Stored.dense(dtypes.float32, (rows * tiling.splits, anchor.shape[-1] + 2))

    _generate_loaders(builder, work, tiling.heads)
    if tiling.splits == 1:
        _generate_epilogue(builder, work.value_run, tiling.heads)
    else:
        builder.stores(part=parts)
    builder.define(
        THREADS=tiling.threads,
        TEAM=tiling.threads // next_power_of_two(tiling.heads),
        HEADS=tiling.heads,
        STRIPS=tiling.strips,
        BLOCK_KEYS=tiling.keys,
        RUN=work.run,
        LANES=work.lanes,
        VALUE_RUN=work.value_run,
        VALUE_LANES=work.value_lanes(tiling.strips),
    )
    builder.sizes(SPLIT_KEYS=sizes.ceil_divide(anchor.inputs[1].shape[-2], tiling.splits))
    groups = rows // tiling.heads * tiling.splits * tiling.strips
    launches = [builder.launch("attention/split.slang", groups, subgroups=True)]

    if tiling.splits > 1:
        builder = _begin(problem, tiling)
        builder.loads(part=parts)
        _generate_epilogue(builder, 1, 1)
        launches.append(builder.for_each("attention/combine.slang", anchor.size))
    return launches


@kernel(attend.ATTENTION, priority=2)
def split_attention(problem: Problem) -> Iterator[Candidate]:
    (q, k, v), guards = problem.anchor.inputs[:3], problem.guards
    if result_of(problem.anchor) is not attend.Result.MEAN or not guards.is_few(
        q.shape[-2], MOST_ROWS
    ):
        return
    keys = guards.roughly(k.shape[-2])
    lengths: tuple[int, ...] = (keys,)
    if not isinstance(k.shape[-2], int):
        _, most = bucket(keys)
        lengths = (most * 3 // 8, most * 3 // 4, most)

    half, depth, value_depth = problem.is_half(k), guards.fix(q.shape[-1]), guards.fix(v.shape[-1])
    run = widest_run(depth, HALF_RUN if half else NUMBER_RUN)
    value_run = widest_run(value_depth, NUMBER_RUN)
    rows = guards.roughly(sizes.product(q.shape[:-1]))
    runs = (run, depth // run, value_run, value_depth // value_run)
    work = _Work(rows, lengths, 2 if half else 4, *runs)
    for tiling in work.tilings(problem.capabilities, _heads_sharing(problem)):
        build = functools.partial(_build, problem, work, tiling)
        yield Candidate(str(tiling), build, registers=work.registers(tiling))
