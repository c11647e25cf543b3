"""Fuses further where products turn out to have few rows, as they do while a model decodes.

Such a product takes little longer than starting a kernel does. So it takes over the product that
gates it, and repeats the normalisation before it in each of its workgroups. Neither would pay with
many rows, which the same graph must serve, so this pass runs for each plan.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from anygpu.compiler.passes.algebra import MULTIPLY
from anygpu.compiler.passes.alias import Placement
from anygpu.compiler.passes.fuse import Group, Path
from anygpu.ir import sizes
from anygpu.ir.graph import Value
from anygpu.ir.guards import Guards
from anygpu.kernels.codegen.tiles import NUMBER_RUN
from anygpu.kernels.matrix.vector import MOST_NORMALISED, rows_held
from anygpu.kernels.problem import base_of
from anygpu.ops import matrix, norms, views

_RESERVED_BUFFERS = 2  # the result and the status word
# A larger product has so many workgroups that repeating costs more. Quantised ones have wide tiles.
_MOST_WEIGHTS, _MOST_QUANTISED = 1 << 23, 1 << 26


def _keeps_order(steps: Iterable[Value]) -> bool:
    return all(view.op is views.RESHAPE for view in steps)


def _leads_to_rows(path: Path) -> bool:
    """Whether it ends in the first operand of a product, which is only reshaped."""
    steps = [step for step in path if step[0].op is not views.RESHAPE]
    return bool(steps) and steps[-1][0].op is matrix.MATMUL and steps[-1][1] == 0


class _Merger:
    def __init__(
        self, placement: Placement, overwritten: Collection[Value], guards: Guards, buffers: int
    ) -> None:
        self.outputs, self.overwritten, self.guards = placement.outputs, overwritten, guards
        self.parts = placement.parts
        self.buffers = buffers - _RESERVED_BUFFERS
        copies = {group: replace(group) for group in placement.groups}
        self.after = {copy: {copies[x] for x in placement.after[g]} for g, copy in copies.items()}
        self.before: dict[Group, set[Group]] = defaultdict(set)
        for group, earlier in self.after.items():
            for other in earlier:
                self.before[other].add(group)

    def rows(self, group: Group) -> int | None:
        if group.anchor is None or group.anchor.op is not matrix.MATMUL:
            return None
        return rows_held(group.anchor, self.guards)

    def can_dissolve(self, group: Group) -> bool:
        """Whether each kernel that waits for it could compute it instead."""
        return (
            group.root not in self.outputs
            and group.root not in self.parts
            and _keeps_order(group.path)
            and not any(value in self.overwritten for value in group.reads)
            and all(
                group.root in reader.reads
                and len({*group.reads, *reader.reads}) - 1 <= self.buffers
                and self.rows(reader)
                for reader in self.before[group]
            )
        )

    def dissolve(self, group: Group) -> None:
        earlier, readers = self.after.pop(group), self.before.pop(group)
        for other in earlier:
            self.before[other].discard(group)
            self.before[other] |= readers
        for reader in readers:
            self.after[reader] = self.after[reader] - {group} | earlier
            reader.members = reader.members | group.members
            reader.reads = {
                value: reader.reads.get(value, set()) | group.reads.get(value, set())
                for value in (*reader.reads, *group.reads)
                if value is not group.root
            }

    def is_gate(self, group: Group) -> bool:
        """Whether it is a product that only the epilogue of its twin reads, element by element."""
        if len(self.before[group]) != 1 or not self.rows(group) or not self.can_dissolve(group):
            return False
        (reader,) = self.before[group]
        products = [x for x in group.members | reader.members if x.op is matrix.MATMUL]
        forms = {(x.inputs[0], x.shape, base_of(x.inputs[1]).op) for x in products}
        steps = (view for path in reader.reads[group.root] for view, _ in path)
        return (len(products), len(forms)) == (2, 1) and _keeps_order([*reader.path, *steps])

    def is_norm_of_rows(self, group: Group) -> bool:
        norm = group.anchor
        if norm is None or norm.op is not norms.NORMALIZE or not self.can_dissolve(group):
            return False

        def takes_it(reader: Group) -> bool:
            assert reader.anchor is not None
            *_, depth, columns = map(
                self.guards.roughly, (weights := reader.anchor.inputs[1]).shape
            )
            is_quantised = base_of(weights).op is MULTIPLY
            return (
                depth == norm.shape[-1]
                and depth * (self.rows(reader) or 0) <= MOST_NORMALISED
                and depth * columns <= (_MOST_QUANTISED if is_quantised else _MOST_WEIGHTS)
                and all(map(_leads_to_rows, reader.reads[group.root]))
            )

        return (
            norm.attrs["axes"] == (norm.rank - 1,)
            and sizes.is_multiple(norm.shape[-1], NUMBER_RUN)
            and all(map(takes_it, self.before[group]))
        )


def fuse_few_rows(
    placement: Placement, overwritten: Collection[Value], guards: Guards, buffers: int
) -> Placement:
    """`overwritten` are the inputs that outputs alias, whose readers must not move."""
    merger = _Merger(placement, overwritten, guards, buffers)
    for applies in (merger.is_gate, merger.is_norm_of_rows):
        for group in list(merger.after):
            if applies(group):
                merger.dissolve(group)
    return replace(placement, groups=list(merger.after), after=merger.after)
