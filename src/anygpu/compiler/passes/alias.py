"""Lets outputs be computed straight into the memory where they are wanted.

Each output ends in a copy. That copy is dropped if the value before it is stored anyway and can
lie in the output's memory. An output that aliases an input overwrites it, so the input's readers
must come first; where they cannot, the copy stays and runs after them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from anygpu.compiler.passes.concatenate import Part, place_parts
from anygpu.compiler.passes.fuse import Group, Path
from anygpu.compiler.passes.orders import Orders, same_layout
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Value
from anygpu.ops import indexing, scattering, views


@dataclass
class Placement:
    groups: list[Group]
    after: dict[Group, set[Group]]  # the kernels that each must wait for
    outputs: dict[Value, str]  # the values that lie in an output
    parts: Mapping[Value, Part]  # and those that lie in a concatenation


def updates_in_place(value: Value, target: Value | None) -> bool:
    return value.op in (indexing.UPDATE_SLICE, scattering.SCATTER) and value.inputs[0] is target


def _reached(edges: Mapping[Group, set[Group]], starts: set[Group]) -> Iterator[Group]:
    seen, stack = set(starts), list(starts)
    while stack:
        yield (group := stack.pop())
        for other in edges[group]:
            if other not in seen:
                seen.add(other)
                stack.append(other)


class _Precedence:
    """Which kernels wait for which."""

    def __init__(self, groups: list[Group], by_root: Mapping[Value, Group]) -> None:
        self.after: dict[Group, set[Group]] = {group: set() for group in groups}
        self._before: dict[Group, set[Group]] = {group: set() for group in groups}
        for group in groups:
            self.wait(group, {by_root[x] for x in group.reads if x in by_root})

    def wait(self, group: Group, earlier: set[Group]) -> None:
        self.after[group] |= earlier
        for other in earlier:
            self._before[other].add(group)

    def bypass(self, group: Group) -> None:
        """Drop it. Those that waited for it now wait for what it did."""
        earlier = self.after.pop(group)
        for other in earlier:
            self._before[other].remove(group)
        for later in self._before.pop(group):
            self.after[later].remove(group)
            self.wait(later, earlier)

    def precedes(self, group: Group, others: set[Group]) -> bool:
        """Whether any of the others waits for it. The search from either end would show that."""
        searches = _reached(self.after, others), _reached(self._before, {group})
        return any(a is group or b in others for a, b in zip(*searches, strict=False))


def _moves_nothing(path: Path) -> bool:
    """Whether the views are transposes that undo each other."""
    if any(view.op is not views.TRANSPOSE for view, _ in path):
        return False
    axes = start = list(range(path[0][0].rank if path else 0))
    for view, _ in path:
        axes = [view.attrs["order"][axis] for axis in axes]
    return axes == start


def _can_overwrite(group: Group, target: Value) -> bool:
    """A thread may read only the element that it writes."""
    paths = group.reads.get(target, set())
    if updates_in_place(group.root, target):
        return paths <= {((group.root, 0),)}
    return all(map(_moves_nothing, paths))


def place(
    groups: list[Group],
    outputs: Mapping[str, Value],
    aliases: Mapping[str, Value],
    wholes: Mapping[Value, Sequence[Value]],
    orders: Orders,
    storage: Mapping[Value, DType],
) -> Placement:
    by_root = {group.root: group for group in groups}
    precedence, placed = _Precedence(groups, by_root), dict[Value, str]()
    readers: dict[Value | None, set[Group]] = defaultdict(set)
    for group in groups:
        for value in group.reads:
            readers[value].add(group)

    for name, copy in outputs.items():
        value, target = copy.inputs[0], aliases.get(name)
        source = by_root.get(value)
        if (
            source is not None
            and value not in placed
            and value not in storage
            and (
                updates_in_place(value, target)
                or same_layout(value.shape, orders[value], orders[copy])
            )
            and (target is None or _can_overwrite(source, target))
            and not precedence.precedes(source, readers[target] - {source})
        ):
            writer = source
            precedence.bypass(by_root[copy])
        else:
            writer = by_root[copy]
        placed[writer.root] = name
        precedence.wait(writer, readers[target] - {writer})
    parts = place_parts(wholes, groups, placed, orders, storage)
    for whole in wholes:
        if whole in parts:
            precedence.bypass(by_root[whole])
    return Placement(list(precedence.after), precedence.after, placed, parts)
