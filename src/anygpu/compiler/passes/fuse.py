"""Decides which values are stored. All others are computed inside the kernels that read them.

It works from the outputs backwards. A value joins the kernel that reads it, unless that would
compute it more than once, and a value that needs a kernel of its own takes over the kernel that
reads it as its epilogue.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from anygpu.compiler.passes.orders import Orders
from anygpu.compiler.passes.precision import matrix_operands
from anygpu.ir import dtypes
from anygpu.ir.graph import CONSTANT, INPUT, Kind, Source, Value, walk
from anygpu.ir.rewrite import rewrite, users
from anygpu.kernels.problem import PACK, PLAIN_VIEWS, base_of, pack
from anygpu.kernels.registry import implementations
from anygpu.ops import attend, coupling, elementwise, forests, indexing, sampling, views
from anygpu.ops.linear_attention import LINEAR_ATTENTION
from anygpu.ops.triangular import SUBSTITUTE

_MOST_OPERATIONS = 96  # in one kernel, which bounds its compile time
_MOST_VIEWS = 16  # in a row, and between a kernel's root and an operation; each deepens the indices
_MOST_REPEATED = 6  # operations that are cheaper to repeat than to store
_MOST_DEQUANTISING = 24
_LONGEST_INLINED_TABLE = 8  # integers, such as the shifts that unpack a word
_RESERVED_BUFFERS = 2  # the result and the status word
_SCRATCH_BUFFERS = 2  # in which a kernel without an epilogue hands on between its passes

_EXPANDING = (views.BROADCAST, views.WINDOWS, indexing.TAKE, indexing.TAKE_ALONG)

# The views between a kernel's root and a value, each with the number of the input that leads on.
Path = tuple[tuple[Value, int], ...]


@dataclass(eq=False)
class Group:
    """The values that one kernel computes."""

    root: Value
    anchor: Value | None = None
    path: tuple[Value, ...] = ()  # the views from the anchor to the root
    members: set[Value] = field(default_factory=set)
    reads: dict[Value, set[Path]] = field(default_factory=lambda: defaultdict(set))
    open: set[Value] = field(default_factory=set)  # what it would have to load, as it stands


class _Use(NamedTuple):
    group: Group
    path: Path
    must_load: bool = False  # the kernel reads it many times over

    @property
    def repeats(self) -> bool:
        return any(view.op in _EXPANDING for view, _ in self.path)

    @property
    def is_epilogue(self) -> bool:
        """Whether each element here becomes exactly one element of the root."""
        invertible = (views.RESHAPE, views.TRANSPOSE)
        return not self.must_load and all(view.op in invertible for view, _ in self.path)


def is_weight(value: Value) -> bool:
    """Whether this is a constant tensor. Packing one happens as it is uploaded."""
    if value.op is PACK and value.attrs["output"] is None:
        return value.inputs[0].op is CONSTANT
    inlined = _LONGEST_INLINED_TABLE if value.dtype in dtypes.INTEGERS else 1
    return value.op is CONSTANT and not 0 < value.attrs["array"].size <= inlined


def _is_given(value: Value) -> bool:
    return value.op is INPUT or is_weight(value)


def _only_widens(value: Value) -> bool:
    """Loading 16-bit floats widens them anyway, and storing the result would double their bytes."""
    is_cast = value.op is elementwise.CAST and value.inputs[0].dtype.itemsize == 2
    return is_cast and value.dtype == dtypes.widened(value.inputs[0].dtype)


class _Fuser:
    def __init__(self, outputs: Sequence[Value], stored: Collection[Value], buffers: int) -> None:
        self.order = walk(outputs, stop=_is_given)
        self.forced = {*outputs, *stored}
        self.buffers = buffers - _RESERVED_BUFFERS
        self.uses: dict[Value, set[_Use]] = defaultdict(set)
        self.groups: list[Group] = []
        self.free: set[Value] = set()  # views of numbers and positions, which need no buffer
        for value in self.order:
            is_free = value.op.kind is Kind.LEAF and not _is_given(value)
            if is_free or (value.op in PLAIN_VIEWS and value.inputs[0] in self.free):
                self.free.add(value)

        readers = users(outputs)
        self.cost: dict[Value, float] = {}  # operations, to compute it from the graph's leaves
        self.ends_epilogue: set[Value] = set()
        for value in self.order:
            if _is_given(value):
                self.cost[value] = 0
                continue
            costly = value.op.kind is Kind.KERNEL or value.op is PACK
            own = math.inf if costly else bool(value.inputs) and value.op not in PLAIN_VIEWS
            self.cost[value] = float(own) + sum(self.cost[x] for x in value.inputs)
            follows = value.op.kind is Kind.POINTWISE or value.op in (
                views.RESHAPE,
                views.TRANSPOSE,
            )
            if takes_epilogue(value) or (
                follows
                and any(x in self.ends_epilogue and len(readers[x]) == 1 for x in value.inputs)
            ):
                self.ends_epilogue.add(value)

    def has_room(self, group: Group, value: Value) -> bool:
        needed = (group.open - {value}) | (set(value.inputs) - self.free)
        has_passes = group.root.op.kind is Kind.KERNEL and not takes_epilogue(group.root)
        buffers = self.buffers - _SCRATCH_BUFFERS * has_passes
        return len(needed) <= buffers and len(group.members) < _MOST_OPERATIONS

    def can_join(self, value: Value, uses: set[_Use]) -> bool:
        if value in self.forced or value.op is PACK:
            return False
        if value.op in PLAIN_VIEWS or value.op.kind is Kind.LEAF:
            return True
        if not all(self.has_room(x.group, value) and len(x.path) <= _MOST_VIEWS for x in uses):
            return False
        if value.source is Source.CONSTANTS and self.cost[value] <= _MOST_DEQUANTISING:
            return True  # it was not folded, since it is larger than what it is computed from
        if any(use.must_load for use in uses):
            return False
        if self.cost[value] <= _MOST_REPEATED or _only_widens(value):
            return True
        (use, *others) = uses
        if others or use.repeats:  # picking lines costs little more than loading them
            return value.op is indexing.TAKE and value.inputs[1].rank == 1
        if value.op.kind is Kind.KERNEL:
            return takes_epilogue(value) and use.is_epilogue and use.group.anchor is None
        return use.is_epilogue or value not in self.ends_epilogue

    def join(self, value: Value, use: _Use) -> None:
        group = use.group
        group.members.add(value)
        group.open.discard(value)
        group.open.update(x for x in value.inputs if x not in self.free)
        if value.op.kind is Kind.KERNEL:
            group.anchor, group.path = value, tuple(view for view, _ in reversed(use.path))
        for number, x in enumerate(value.inputs):
            if value.op.kind is Kind.POINTWISE:
                self.uses[x].add(_Use(group, use.path))
            else:
                must_load = use.must_load if value.op in PLAIN_VIEWS else _rereads(value, number)
                self.uses[x].add(_Use(group, (*use.path, (value, number)), must_load))

    def run(self) -> list[Group]:
        for value in reversed(self.order):
            uses = self.uses.pop(value, set())
            if not _is_given(value) and self.can_join(value, uses):
                for use in uses:
                    self.join(value, use)
                continue
            for use in uses:
                use.group.reads[value].add(use.path)
            if not _is_given(value):
                self.groups.append(Group(value))
                self.join(value, _Use(self.groups[-1], ()))
        return self.groups[::-1]


def takes_epilogue(value: Value) -> bool:
    kernels = implementations(value.op) if value.op.kind is Kind.KERNEL else []
    return bool(kernels) and all(kernel.epilogue for kernel in kernels)


def _rereads(value: Value, number: int) -> bool:
    x = value.inputs[number]
    is_shared = x.source is Source.INPUTS and base_of(x).size != x.size
    if value.op is attend.ATTENTION and is_shared:  # as a mask is, by every head
        return True
    if value.op in (forests.FOREST, coupling.COUPLE, sampling.GRID_SAMPLE):
        return True
    if value.op is LINEAR_ATTENTION:  # each column reads all but the values and the state
        return number not in (2, 5)
    if value.op is SUBSTITUTE:  # each column reads all the coefficients
        return number == 0
    return number < len(matrix_operands(value))


def cut_chains(outputs: Sequence[Value]) -> list[Value]:
    """Copy a view in each long chain of them, if possible one that repeats no element.

    The view itself cannot be what is stored, since a kernel's own views would merge with it.
    """
    lengths: dict[Value, int] = {}
    orders = Orders()

    def rule(value: Value) -> Value | None:
        if value.op not in PLAIN_VIEWS:
            return None
        lengths[value] = lengths.get(value.inputs[0], 0) + 1
        is_long = lengths[value] > _MOST_VIEWS * (2 if value.op in _EXPANDING else 1)
        return pack(value, orders[value]) if is_long else None

    return rewrite(outputs, rule)


def fuse(outputs: Sequence[Value], stored: Collection[Value], buffers: int) -> list[Group]:
    """The kernels, each after those that it reads. `stored` values are never fused away."""
    return _Fuser(outputs, stored, buffers).run()
