"""Writes signatures and schedules down as a module's data, which refers to no graph."""

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

from anygpu.compiler.schedule import Area, Region, Schedule, Step
from anygpu.errors import InputError
from anygpu.ir import sizes
from anygpu.ir.graph import Graph, Value
from anygpu.ir.guards import Condition
from anygpu.ir.sizes import Apply, Expr, Size, Symbol
from anygpu.kernels.problem import Assertion
from anygpu.module.expressions import Bindings, Conditions, Expressions, Place
from anygpu.module.function import Input, Output, Signature
from anygpu.module.plan import Check, Dispatch, Entry, Layout, Plan, Shaders, check_count

T = TypeVar("T")


def _numbered(things: Iterable[T], start: int = 0) -> dict[T, int]:
    return {thing: number for number, thing in enumerate(dict.fromkeys(things), start)}


class SymbolNames:
    """A name for each symbol that no other has. They depend only on the order of asking."""

    def __init__(self) -> None:
        self._names: dict[Symbol, str] = {}
        self._symbols: dict[str, Symbol] = {}

    def copy(self) -> "SymbolNames":
        copy = SymbolNames()
        copy._names, copy._symbols = dict(self._names), dict(self._symbols)
        return copy

    def of(self, symbol: Symbol) -> str:
        if symbol not in self._names:
            name = symbol.name.lstrip("\0")  # which marks strides
            while name in self._symbols:
                name += f"#{len(self._symbols)}"
            self._names[symbol], self._symbols[name] = name, symbol
        return self._names[symbol]

    def symbol(self, name: str) -> Symbol:
        """One that has no owner yet, such as a stride's, is made."""
        if name not in self._symbols:
            self._symbols[name] = symbol = Symbol(name)
            self._names[symbol] = name
        return self._symbols[name]

    def named(self, bindings: sizes.Bindings) -> dict[str, int]:
        return {self.of(symbol): value for symbol, value in bindings.items()}

    def resolved(self, bindings: Bindings) -> dict[Symbol, int]:
        return {self.symbol(name): value for name, value in bindings.items()}


class ExpressionWriter:
    """Computes what several sizes share only once."""

    def __init__(self, names: SymbolNames) -> None:
        self._names = names
        self._numbers: list[int] = []
        self._symbols: dict[str, Place] = {}
        self._steps: list[tuple[str, Place, Place, Place]] = []
        self._places: dict[Hashable, Place] = {}

    def _new(self, key: Hashable, number: int = 0) -> Place:
        self._places[key] = place = len(self._numbers)
        self._numbers.append(int(number))
        return place

    def _step(self, operation: str, a: Place, b: Place) -> Place:
        if (operation, a, b) not in self._places:
            self._steps.append((operation, a, b, self._new((operation, a, b))))
        return self._places[operation, a, b]

    def _write(self, size: Expr) -> Place:
        """Its parts have their places."""
        if isinstance(size, Symbol):
            self._symbols[self._names.of(size)] = place = self._new(size)
            return place
        if isinstance(size, Apply):
            first, last = self.place(size.args[0]), self.place(size.args[-1])
            return (
                first if size.function is int else self._step(size.function.__name__, first, last)
            )
        total = None
        for atoms, factor in size.terms.items():
            term, *others = self.places(atoms if factor == 1 and atoms else (*atoms, factor))
            for other in others:
                term = self._step("multiply", term, other)
            total = term if total is None else self._step("add", total, term)
        assert total is not None
        return total

    def place(self, size: Size) -> Place:
        if (place := self._places.get(size)) is not None:
            return place
        if isinstance(size, int):
            return self._new(size, size)
        for part in sizes.in_order([size], self._places.__contains__):
            self._places[part] = self._write(part)
        return self._places[size]

    def places(self, listed: Iterable[Size]) -> tuple[Place, ...]:
        return tuple(map(self.place, listed))

    def expressions(self) -> Expressions:
        return Expressions(tuple(self._numbers), self._symbols, tuple(self._steps))

    def conditions(self, listed: Iterable[Condition]) -> Conditions:
        zero = self.place(0)
        tests = tuple(self._step(x.relation, self.place(x.difference), zero) for x in listed)
        return Conditions(self.expressions(), tests)


def signature_of(
    graph: Graph, outputs: Mapping[str, Value], aliases: Mapping[str, str], names: SymbolNames
) -> Signature:
    for name, value in outputs.items():
        if not isinstance(value, Value) or value.graph is not graph:
            raise InputError(f"output {name!r} is not a value of this graph")
    overwrites = collections.Counter(aliases.values())
    for name, source in aliases.items():
        if name not in outputs or source not in graph.inputs:
            raise InputError(f"the alias {name!r}: {source!r} must name an output and an input")
        y, x = outputs[name], graph.inputs[source]
        if (y.dtype, y.shape) != (x.dtype, x.shape) or overwrites[source] > 1:
            raise InputError(f"output {name!r} {y} cannot take the place of input {source!r} {x}")

    def declared(size: Size) -> int | str:
        """Where it is a multiple of a symbol, a run has to give that symbol's value."""
        if isinstance(size, Symbol):
            return names.of(size)
        return size if isinstance(size, int) else f"{size}"

    inputs = {k: Input(x.dtype, tuple(map(declared, x.shape))) for k, x in graph.inputs.items()}
    writer, conditions = ExpressionWriter(names), graph.guards.conditions
    results = {k: Output(x.dtype, writer.places(x.shape)) for k, x in outputs.items()}
    messages = tuple(map(str, conditions))
    refusals = frozenset(number for number, x in enumerate(conditions) if x.message)
    guards = writer.conditions(conditions)
    return Signature(inputs, results, dict(aliases), guards, messages, refusals)


def _counts_of(step: Step) -> Iterator[Size]:
    for (tensor, _), region in zip(step.launch.slots, step.regions, strict=True):
        yield sizes.product(tensor.shape)
        if region.area in (Area.INPUT, Area.OUTPUT):  # a caller's strides may leave gaps
            yield tensor.extent()
    yield from step.launch.counts


def symbolic_counts(steps: Iterable[Step]) -> dict[Size, str]:
    """What indices run up to, each with its first node. Refuses a fixed one that is too large."""
    counts: dict[Size, str] = {}
    for step in steps:
        node = step.info.nodes[-1] if step.info.nodes else ""
        for count in _counts_of(step):
            if isinstance(count, int):
                check_count(count, node)
            else:
                counts.setdefault(count, node)
    return counts


def plan_of(
    schedule: Schedule,
    signature: Signature,
    layouts: tuple[Layout, ...],
    names: SymbolNames,
    weights: Mapping[Value, str],
    number_of: Callable[[Value], int],
) -> Plan:
    """`weights` has the key of each, and `number_of` numbers a value that may overflow."""
    steps, writer = schedule.steps, ExpressionWriter(names)
    counts = symbolic_counts(steps)
    assertions = (x for step in steps for x in step.launch.parameters if isinstance(x, Assertion))
    checks = _numbered(assertions, 1)
    words = [
        [checks[x] if isinstance(x, Assertion) else x for x in s.launch.parameters] for s in steps
    ]
    parameters = _numbered(x for listed in words for x in listed)
    pairs = zip(steps, words, strict=True)
    exact = {x for step, listed in pairs for x in listed if x not in step.launch.wrapping}

    regions = [region for step in steps for region in step.regions]
    scratch = _numbered((x for x in regions if x.area is Area.SCRATCH), len(parameters))
    used = (weights[x.key] for x in regions if isinstance(x.key, Value))
    keys = _numbered(used, len(parameters) + len(scratch))
    first_argument = len(parameters) + len(scratch) + len(keys)
    arguments = dict(zip((Area.INPUT, Area.OUTPUT), signature.arguments(), strict=True))
    count = sum(map(len, arguments.values()))
    accessed: dict[bool, set[int]] = {False: set(), True: set()}

    def entry(region: Region, written: bool) -> Entry:
        if region.area is Area.SCRATCH:
            return scratch[region]
        if isinstance(region.key, Value):
            return keys[weights[region.key]]
        if region.area is Area.STATUS:
            return first_argument + count
        accessed[written].add(number := arguments[region.area][f"{region.key}"])
        return first_argument + number

    # The sizes of an empty tensor would be constants that a compiler refuses to divide by.
    shaders = _numbered(step.launch.shader for step in steps if step.launch.groups != 0)
    grids = [step.launch.groups for step in steps]
    dispatches = tuple(
        Dispatch(
            step.info,
            step.level,
            None if grid == 0 else shaders[step.launch.shader],
            tuple(map(entry, step.regions, (slot.written for slot in step.launch.slots))),
            tuple(parameters[x] for x in listed),
            writer.places(grid if isinstance(grid, tuple) else [grid]),
            writer.place(step.cost),
        )
        for step, listed, grid in zip(steps, words, grids, strict=True)
    )
    return Plan(
        layouts=layouts,
        required=ExpressionWriter(names).conditions(schedule.guards.conditions),
        preferred=ExpressionWriter(names).conditions(schedule.guards.preferences),
        parameters=writer.places(parameters),
        wrapping=frozenset(entry for x, entry in parameters.items() if x not in exact),
        regions=writer.places(x.offset for x in scratch),
        extents=writer.places(x.size for x in scratch),
        weights=tuple(keys),
        arguments=count,
        read=frozenset(accessed[False]),
        written=frozenset(accessed[True]),
        scratch=writer.place(schedule.scratch),
        cost=writer.place(sizes.total(step.cost for step in steps)),
        rounded=writer.places(dict.fromkeys(x for x in grids if isinstance(x, Expr))),
        exact=writer.places(dict.fromkeys(x for y in grids if isinstance(y, tuple) for x in y)),
        counts={writer.place(size): node for size, node in counts.items()},
        checks=tuple(
            Check(x.message, number_of(x.value) if x.is_overflow else None) for x in checks
        ),
        shaders=Shaders(tuple(shaders)),
        dispatches=dispatches,
        sizes=writer.expressions(),
    )
