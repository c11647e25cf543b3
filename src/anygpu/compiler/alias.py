"""Lets outputs be computed straight into the memory where they are wanted.

Each output ends in a copy. That copy is dropped if the value before it is stored anyway and can
lie in the output's memory. An output that aliases an input overwrites it, so the input's readers
must come first; where they cannot, the copy stays and runs after them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from anygpu.compiler.fuse import Group, Path
from anygpu.compiler.orders import Orders, same_layout
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Value
from anygpu.ops import indexing, views


@dataclass
class Placement:
    groups: list[Group]
    after: dict[Group, set[Group]]  # the kernels that each must wait for
    outputs: dict[Value, str] = field(default_factory=dict)  # the values that lie in an output


def updates_in_place(value: Value, target: Value | None) -> bool:
    return value.op is indexing.UPDATE_SLICE and value.inputs[0] is target


def _ancestors(after: Mapping[Group, set[Group]], groups: set[Group]) -> set[Group]:
    seen: set[Group] = set()
    while groups:
        groups = {earlier for group in groups for earlier in after[group]} - seen
        seen |= groups
    return seen


def _moves_nothing(path: Path) -> bool:
    """Whether the views are transposes that undo each other."""
    if any(view.op is not views.TRANSPOSE for view, _ in path):
        return False
    axes = start = list(range(path[0][0].rank if path else 0))
    for view, _ in path:
        axes = [view.attrs["order"][axis] for axis in axes]
    return axes == start


def _can_overwrite(group: Group, target: Value, readers: set[Group], placement: Placement) -> bool:
    # A thread may read only the element that it writes.
    paths = group.reads.get(target, set())
    if updates_in_place(group.root, target):
        if not paths <= {((group.root, 0),)}:
            return False
    elif not all(map(_moves_nothing, paths)):
        return False
    return group not in _ancestors(placement.after, readers - {group})


def place_outputs(
    groups: list[Group],
    outputs: Mapping[str, Value],
    aliases: Mapping[str, Value],
    orders: Orders,
    storage: Mapping[Value, DType],
) -> Placement:
    by_root = {group.root: group for group in groups}
    after = {group: {by_root[x] for x in group.reads if x in by_root} for group in groups}
    placement = Placement(list(groups), after)

    for name, copy in outputs.items():
        value, target = copy.inputs[0], aliases.get(name)
        readers = {group for group in placement.groups if target in group.reads}
        direct = (
            value in by_root
            and value not in placement.outputs
            and value not in storage
            and (
                updates_in_place(value, target)
                or same_layout(value.shape, orders[value], orders[copy])
            )
            and (target is None or _can_overwrite(by_root[value], target, readers, placement))
        )
        if direct:
            placement.groups.remove(by_root[copy])
            del after[by_root[copy]]
        writer = by_root[value if direct else copy]
        placement.outputs[writer.root] = name
        after[writer] |= readers - {writer}
    return placement
