"""Chooses a kernel for each fused group, and schedules them."""

import dataclasses
import fnmatch
import graphlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from anygpu.backends.base import Capabilities, Precompiled, Shader
from anygpu.compiler.memory import Life, byte_size, plan_scratch
from anygpu.compiler.optimise import Optimised
from anygpu.compiler.options import Options
from anygpu.compiler.passes.alias import updates_in_place
from anygpu.compiler.passes.few_rows import fuse_few_rows
from anygpu.compiler.passes.fuse import Group, is_weight
from anygpu.compiler.passes.orders import row_major
from anygpu.compiler.schedule import Area, Region, Schedule, Step
from anygpu.compiler.structure import Structure
from anygpu.compiler.work import check_operands, cost_of, signature
from anygpu.errors import UnsupportedError
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import INPUT, Value, walk
from anygpu.ir.guards import Guards
from anygpu.ir.interpret import describe
from anygpu.ir.sizes import Bindings
from anygpu.kernels.custom.call import CUSTOM, LEFT_BEHIND
from anygpu.kernels.elementwise.elementwise import elementwise
from anygpu.kernels.elementwise.together import is_small, together
from anygpu.kernels.matrix.vector import further_kernels
from anygpu.kernels.problem import STATUS, Launch, Problem, Stored, pack
from anygpu.kernels.registry import Candidate, Implementation, Variant, implementations, named
from anygpu.module.plan import DispatchInfo
from anygpu.ops.indexing import UPDATE_SLICE

# The inputs and outputs that are not dense, by area and name.
Layouts = Mapping[tuple[Area, str], Stored]
_Scheduled = tuple[Launch, DispatchInfo, tuple[int, ...]]  # with the numbers of its problems
Choice = tuple[Implementation, str, Candidate]  # with its full name

_FUSING = ("fragment_vector_product", "vector_product")  # they take what `few_rows` has fused
_MOST_MISFITS = 12  # of one problem, after which the least bad of them is taken
_SMALLEST_DELAYED = 1 << 19  # elements; smaller results gain more from sharing a dispatch


def _variant_of(choice: Choice) -> Variant:
    implementation, _, candidate = choice
    return implementation, candidate.tested_as or candidate.variant


def _lighter_first(
    choices: Iterator[Choice], misfits: Sequence[tuple[float, Choice]]
) -> Iterator[Choice]:
    """As `misfits` grows, a kernel's variants that need no fewer registers go to its end."""
    for implementation, variants in itertools.groupby(choices, key=lambda choice: choice[0]):
        heavy = []
        for choice in variants:
            needs = [x.registers for _, (kernel, _, x) in misfits if kernel is implementation]
            if needs and choice[2].registers >= min(needs):
                heavy.append(choice)
            else:
                yield choice
        yield from sorted(heavy, key=lambda choice: choice[2].registers)


def for_any_size(problem: Problem) -> Problem:
    """Its candidates depend on no bucket, and on one core none of them is split."""
    device = dataclasses.replace(problem.capabilities, cores=1)
    return dataclasses.replace(problem, capabilities=device, guards=problem.guards.general())


def _refused(problem: Problem) -> UnsupportedError:
    what = describe(problem.anchor)
    return UnsupportedError(f"the driver has failed to build each kernel for {what}")


def _is_large(group: Group) -> bool:
    return isinstance(size := group.root.size, int) and size >= _SMALLEST_DELAYED


def _nodes_of(group: Group) -> tuple[str, ...]:
    inside = walk([group.root], stop=lambda value: value not in group.members)
    computed = (x for x in inside if x in group.members and x.inputs)
    return tuple(dict.fromkeys(node for value in computed for node in value.origin))


@dataclasses.dataclass
class Lowering:
    """Makes one schedule, for the sizes around `bindings`."""

    optimised: Optimised
    capabilities: Capabilities
    options: Options
    trusts: Callable[[Implementation], bool]
    bindings: Bindings
    layouts: Layouts
    tuned: Mapping[str, str] = dataclasses.field(default_factory=dict)  # kernels by signature
    precompiled: Precompiled | None = None
    most_together: int = 4  # small kernels in one dispatch
    # How badly a shader is known to fit the device's registers. Infinite if it is refused.
    penalty: Callable[[Shader], float] = lambda _: 0

    def __post_init__(self) -> None:
        self.wrong: set[Variant] = set()  # that are not to be chosen
        self.variants: set[Variant] = set()  # of the meta-commands in the last levels
        self._built: dict[tuple[Group, str], list[Launch]] = {}
        self._guards = self.new_guards()
        self._stored: dict[Value, Stored] = {}
        self._wholes: dict[Stored, Stored] = {}  # that the parts of concatenations lie in
        self._regions: dict[Stored, Region] = {STATUS: Region(Area.STATUS, size=4)}
        self._placement = self.optimised.placement
        if not self.options.custom and not self.options.prefer:  # those choose for each operation
            overwritten, buffers = {*self.optimised.aliases.values()}, self.capabilities.buffers
            self._placement = fuse_few_rows(self._placement, overwritten, self._guards, buffers)
        self._loaded = {value for group in self._placement.groups for value in group.reads}
        self.problems = [(x, self._problem(x)) for x in self._placement.groups]
        self._structures = {group: Structure([problem]) for group, problem in self.problems}
        self._joined: dict[Hashable, tuple[Structure, Launch]] = {}

    def new_guards(self) -> Guards:
        return Guards(self.bindings, self.options.size_bits)

    def _is_narrowed(self, value: Value, stored: DType) -> bool:
        is_guarded = self.options.guards_float16 and value not in self.optimised.unwidenable
        return stored == dtypes.float16 and (value.dtype != stored or is_guarded)

    def _store(self, value: Value) -> Stored:
        if value in self._stored:
            return self._stored[value]
        optimised = self.optimised
        output = optimised.placement.outputs.get(value)
        if output is not None and output in optimised.aliases:
            tensor = self._store(optimised.aliases[output])
        elif output is not None:
            order = optimised.transposed[output]
            tensor = Stored.dense(value.dtype, value.shape, order)
            if given := self.layouts.get((Area.OUTPUT, output)):
                strides = tuple(given.strides[order.index(axis)] for axis in range(value.rank))
                tensor = dataclasses.replace(given, shape=value.shape, strides=strides)
            if value in self._loaded and self._is_narrowed(value, value.dtype):
                tensor = dataclasses.replace(tensor, narrowed=True)
            self._regions[tensor] = Region(Area.OUTPUT, output)
        elif (part := optimised.placement.parts.get(value)) and part.whole is not value:
            whole = self._store(part.whole)
            offset = part.start * whole.strides[part.whole.attrs["axis"]]
            tensor = dataclasses.replace(whole, shape=value.shape, offset=offset)
            self._wholes[tensor] = whole
        elif value.op is INPUT:
            key = (Area.INPUT, value.attrs["name"])
            tensor = self.layouts.get(key) or Stored.dense(value.dtype, value.shape)
            self._regions[tensor] = Region(*key)
        else:
            dtype = optimised.storage.get(value, value.dtype)
            strides = sizes.dense_strides(value.shape, optimised.orders[value])
            tensor = Stored(dtype, value.shape, strides, narrowed=self._is_narrowed(value, dtype))
            if is_weight(value):
                self._regions[tensor] = Region(Area.WEIGHT, value)
        self._stored[value] = tensor
        return tensor

    def _problem(self, group: Group) -> Problem:
        if group.anchor is not None:
            check_operands(group.anchor, self._guards)
        root, target = group.root, self._store(group.root)
        output = self.optimised.placement.outputs.get(root, "")
        if root.op is UPDATE_SLICE and updates_in_place(root, self.optimised.aliases.get(output)):
            update, whole = root.inputs[1], target
            start = whole.position(root.attrs["starts"])
            root = pack(update, row_major(update.rank), output)
            target = dataclasses.replace(whole, shape=update.shape, offset=start)
            self._regions[target] = self._regions[whole]
        return Problem(
            root=root,
            target=target,
            anchor=root if group.anchor is None else group.anchor,
            path=group.path,
            stored={value: self._store(value) for value in group.reads},
            orders=self.optimised.orders,
            capabilities=self.capabilities,
            guards=self._guards,
            specialised=self.options.specialised,
        )

    def candidates(self, problem: Problem) -> Iterator[Choice]:
        offers = (*self.options.custom, *implementations(problem.anchor.op))
        for implementation in map(named, _FUSING) if further_kernels(problem) else offers:
            if self.options.metacommands or not implementation.metacommand:
                for candidate in implementation.offer(problem):
                    if not implementation.metacommand or self.trusts(implementation):
                        yield (
                            implementation,
                            f"{implementation.name} {candidate.variant}",
                            candidate,
                        )

    def _is_right(self, choice: Choice) -> bool:
        return _variant_of(choice) not in self.wrong

    def _is_at_hand(self, launches: Sequence[Launch]) -> bool:
        return self.precompiled is None or all(x.shader in self.precompiled for x in launches)

    def _precompiled_first(self, choices: Iterator[Choice], names: set[str]) -> Iterator[Choice]:
        """What the caller has asked for by name stays first, even if it must be compiled."""

        def is_asked(implementation: Implementation, name: str) -> bool:
            return implementation.custom or fnmatch.fnmatchcase(name, self.options.prefer or "")

        for best in choices:
            for implementation, name, candidate in itertools.chain([best], choices):
                if is_asked(implementation, name) != is_asked(*best[:2]):
                    break
                if name in names and self._is_at_hand(launches := candidate.build()):
                    yield implementation, name, candidate._replace(build=launches.copy)
            yield best

    def _launches(self, group: Group, choice: Choice) -> list[Launch]:
        _, name, candidate = choice
        if (group, name) not in self._built:
            self._built[group, name] = candidate.build()
        return self._built[group, name]

    def _best_fit(self, group: Group, choices: Iterator[Choice], pattern: str) -> Choice | None:
        """The first that has no penalty. One that matches `pattern` is wanted even if it spills."""
        misfits: list[tuple[float, Choice]] = []
        for choice in _lighter_first(choices, misfits):
            implementation, name, _ = choice
            launches = self._launches(group, choice)
            if misfits and not self._is_at_hand(launches):
                break
            penalty = sum(self.penalty(launch.shader) for launch in launches)
            if penalty == math.inf:
                continue
            if not penalty or implementation.custom or fnmatch.fnmatchcase(name, pattern):
                return choice
            misfits.append((penalty, choice))
            if len(misfits) == _MOST_MISFITS:
                break
        return min(misfits, key=lambda misfit: misfit[0])[1] if misfits else None

    def _choose(self, group: Group, problem: Problem) -> tuple[Choice, list[Launch] | None]:
        """A kernel and its launches, which are None if it would best share a dispatch."""
        choices, pattern = self.candidates(problem), self.options.prefer
        choices = filter(self._is_right, choices)
        if self.tuned and not pattern and not self.options.custom:
            pattern = self.tuned.get(signature(problem, self.options.metacommands))
        if pattern:
            choices = iter(sorted(choices, key=lambda c: not fnmatch.fnmatchcase(c[1], pattern)))
        if self.precompiled is not None:
            general = filter(self._is_right, self.candidates(for_any_size(problem)))
            choices = itertools.chain(choices, general)
            choices = self._precompiled_first(choices, self.precompiled.kernels)
        if (choice := next(choices, None)) is None:
            raise UnsupportedError(f"no kernel for {describe(problem.anchor)} fits this device")

        launches = None
        if choice[0].offer is not elementwise or not is_small(problem):
            choice = self._best_fit(group, itertools.chain([choice], choices), pattern or "")
            if choice is None:
                raise _refused(problem)
            launches = self._launches(group, choice)
        if choice[0].metacommand:
            self.variants.add(_variant_of(choice))
        return choice, launches

    def _choose_all(self) -> Iterator[tuple[Group, tuple[list[Launch] | None, DispatchInfo]]]:
        """Once for each structure, but for users' own kernels, which may look at anything."""
        chosen: dict[Hashable, tuple[Structure, Choice, list[Launch] | None]] = {}
        for group, problem in self.problems:
            structure = self._structures[group]
            is_users = self.options.custom or problem.anchor.op in (CUSTOM, LEFT_BEHIND)
            key = group if is_users else structure.key
            if (known := chosen.get(key)) is None:
                known = chosen[key] = structure, *self._choose(group, problem)
            original, (implementation, name, _), launches = known
            info = DispatchInfo(name, implementation.metacommand, _nodes_of(group))
            launches = launches and structure.adapted(launches, original)
            yield group, (launches, info)

    def _joint_launch(self, problems: Sequence[Problem]) -> Launch:
        structure = Structure(problems)
        if (known := self._joined.get(structure.key)) is None:
            known = self._joined[structure.key] = structure, together(problems)
        return structure.adapted([known[1]], known[0])[0]

    def _together(self, parts: Sequence[tuple[int, DispatchInfo]]) -> list[_Scheduled]:
        """Such as a layer's rotated queries and the appends to its keys and values."""
        numbers = tuple(number for number, _ in parts)
        try:
            launch = self._joint_launch([self.problems[number][1] for number in numbers])
        except UnsupportedError:  # they need more buffers than one dispatch has
            if len(parts) == 1:
                raise
            launch = None
        if launch is None or (
            len(parts) > 1 and (not self._is_at_hand([launch]) or self.penalty(launch.shader))
        ):
            return self._together(parts[:-1]) + self._together(parts[-1:])
        if self.penalty(launch.shader) == math.inf:
            raise _refused(self.problems[numbers[0]][1])
        nodes = dict.fromkeys(node for _, info in parts for node in info.nodes)
        return [(launch, dataclasses.replace(parts[0][1], nodes=tuple(nodes)), numbers)]

    def levels(self) -> list[list[_Scheduled]]:
        """Each launch goes into the first level after all that it waits for."""
        after = self._placement.after
        self.variants = set()
        choices = dict(self._choose_all())
        launches = {group: x for group, (x, _) in choices.items() if x is not None}
        starts: dict[Group, int] = {}
        ends: dict[Group, int] = {}
        for group in graphlib.TopologicalSorter(after).static_order():
            starts[group] = max((ends[earlier] for earlier in after[group]), default=0)
            ends[group] = starts[group] + (len(launches[group]) if group in launches else 1)
        # Weights that are inputs are packed in each run, and would all take scratch at once.
        needed: dict[Group, int] = {}
        for group, start in starts.items():
            for earlier in filter(lambda x: not after[x] and _is_large(x), after[group]):
                needed[earlier] = min(needed.get(earlier, start), start)
        starts |= {group: level - ends[group] for group, level in needed.items()}

        levels: dict[int, list[_Scheduled]] = defaultdict(list)
        sharing: dict[int, list[tuple[int, DispatchInfo]]] = defaultdict(list)
        for number, (group, (_, info)) in enumerate(choices.items()):
            if group not in launches:
                sharing[starts[group]].append((number, info))
            for level, launch in enumerate(launches.get(group, ()), starts[group]):
                levels[level].append((launch, info, (number,)))
        for level, parts in sharing.items():
            for first in range(0, len(parts), self.most_together):
                levels[level] += self._together(parts[first : first + self.most_together])
        return [levels[level] for level in range(len(levels))]

    def _overwritable(self, number: int) -> list[Stored]:
        """What a kernel reads only at the place that it then writes, such as a residual."""
        group, problem = self.problems[number]
        if further_kernels(problem) or group.root in self._placement.parts:
            return []
        target = problem.target
        own = (x for x, paths in group.reads.items() if paths == {()})
        tensors = (problem.stored[value] for value in own if value not in self._placement.parts)
        return [x for x in tensors if (x.dtype, x.strides) == (target.dtype, target.strides)]

    def _lives(self, levels: list[list[_Scheduled]]) -> list[Life]:
        uses: dict[Stored, list[int]] = defaultdict(list)  # the level of each launch
        for level, launches in enumerate(levels):
            for launch, _, _ in launches:
                tensors = (self._wholes.get(slot.tensor, slot.tensor) for slot in launch.slots)
                for tensor in dict.fromkeys(tensors):
                    if tensor not in self._regions:
                        uses[tensor].append(level)
        lives = {tensor: Life([tensor], used[0], used[-1]) for tensor, used in uses.items()}

        for level, launches in enumerate(levels):
            for launch, _, (number, *others) in launches:
                target, slots = self.problems[number][1].target, {x.tensor for x in launch.slots}
                if others or target not in slots or uses.get(target, [-1])[0] != level:
                    continue
                for old in self._overwritable(number):
                    last_two = uses.get(old, [])[-2:]
                    if old in slots and [x for x in last_two if x >= level] == [level]:
                        lives[old].tensors.append(target)
                        lives[old].last, lives[target] = lives[target].last, lives[old]
                        break
        return [life for tensor, life in lives.items() if life.tensors[0] is tensor]

    def schedule(self, levels: list[list[_Scheduled]]) -> Schedule:
        """Of its last levels."""
        offsets, scratch = plan_scratch(self._lives(levels), self._guards)
        for tensor, offset in offsets.items():
            self._regions[tensor] = Region(Area.SCRATCH, None, offset, byte_size(tensor))
        for part, whole in self._wholes.items():
            self._regions[part] = self._regions[whole]

        def step(level: int, launch: Launch, info: DispatchInfo, problems: tuple[int, ...]) -> Step:
            regions = tuple(self._regions[slot.tensor] for slot in launch.slots)
            cost = sizes.total(cost_of(self.problems[x][0], info.metacommand) for x in problems)
            return Step(launch, regions, info, level, problems[0], problems[1:], cost)

        steps = tuple(step(number, *x) for number, level in enumerate(levels) for x in level)
        return Schedule(steps, scratch, self._guards)
