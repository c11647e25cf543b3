"""Finds the node at which a wrong result begins.

Showing a value changes what is fused, so at first only those are shown that kernels store anyway.
The reference then computes each from the contender's own earlier ones, so no error is inherited,
and none is blamed on a node that only amplifies it. If the fault goes away even so, the model is
cut ever closer to it, which leaves all before the cut as it was.
"""

import bisect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from anygpu.qualify.contenders.runner import RunResult
from anygpu.qualify.isolation import Failure
from anygpu.qualify.reference.matching import GROSS, Match, Tolerance, Values, is_float
from anygpu.qualify.reference.oracles import Oracles
from anygpu.qualify.reference.subject import Subject
from anygpu.qualify.report.schema import Cause, Difference

# Operators that round inside, and all those that turn the least change into a whole step.
_ROUNDING = ("QLinear", "Quantize", "DynamicQuantize", "QGemm", "QAttention", "MatMulNBits")
_STEPS = (
    *_ROUNDING,
    *("ArgM", "Cast", "Ceil", "Equal", "Floor", "Greater", "Hardmax", "Less", "Round", "Sign"),
    *("NonMaxSuppression", "NonZero", "TopK", "TreeEnsemble", "LinearClassifier", "SVMClassifier"),
)
_JITTERS = 8
_AS_WRONG = 3  # a factor between errors


def _tensors(values: Values, names: Iterable[str]) -> Values:
    return {name: values[name] for name in names if isinstance(values.get(name), np.ndarray)}


@dataclass
class FaultSearch:
    subject: Subject
    oracles: Oracles
    tolerance: Tolerance
    feeds: Values
    original: RunResult  # the one that was wrong
    errors: Mapping[str, float]  # of its wrong outputs
    run_model: Callable[[Path, Values], RunResult]

    def first_difference(self) -> Difference | None:
        stored = self._stored()
        try:
            shown = self._show(stored)
            found = self._faulty_node(stored, shown) or self._inherited(shown)
        except Failure:  # there may be no room for so many values
            found = None
        return found or self._by_cutting()

    def _show(self, names: Iterable[str], whole: bool = True) -> Values:
        subject = self.subject
        names = [*names, *subject.outputs * whole]
        needed = {*subject.behind(names)}
        drawn = [x for x in subject.random if subject.producers[x] in needed]
        return self.run_model(subject.copy([*names, *drawn]), self.feeds).outputs

    def _in_order(self, names: Iterable[str]) -> list[str]:
        producers = self.subject.producers
        computed = (x for x in names if x in producers and x not in self.subject.random)
        return sorted(computed, key=producers.__getitem__)

    def _op(self, name: str) -> str:
        return str(self.subject.nodes[self.subject.producers[name]].op_type)

    def _written(self, numbers: Iterable[int]) -> list[str]:
        subject = self.subject
        read = {x for reads in subject.reads for x in reads}.union(subject.outputs)
        nodes = (subject.nodes[number] for number in numbers)
        return [x for node in nodes if node.op_type != "Constant" for x in node.output if x in read]

    def _stored(self) -> list[str]:
        """The results of the nodes that no other node of the same kernel depends on."""
        subject, dispatches = self.subject, self.original.dispatches
        if not dispatches:
            return self._written(subject.behind(subject.outputs))
        numbers = {node.name: number for number, node in enumerate(subject.nodes)}
        ancestors: list[int] = []  # as sets of bits
        for reads in subject.reads:
            ancestors.append(0)
            for number in map(subject.producers.__getitem__, reads):
                ancestors[-1] |= ancestors[number] | 1 << number
        last = {numbers[x.node] for x in self.original.fallbacks if x.node in numbers}
        last |= {i for i, x in enumerate(subject.nodes) if x.op_type in ("If", "Loop", "Scan")}
        for dispatch in dispatches:
            members = [numbers[name] for name in dispatch.nodes if name in numbers]
            last.update(x for x in members if not any(ancestors[y] >> x & 1 for y in members))
        return self._written(sorted(last))

    def _own_faults(self, shown: Values) -> tuple[dict[str, Match], Values]:
        """The values that do not follow from the shown ones before them, and what would."""
        names = self._in_order(shown)
        fed = _tensors(shown, [*names, *self.subject.random])
        expected = self.oracles.run(self.feeds, names, fed)
        faults = {}
        for name in names:
            match = self._step_tolerance(name, fed).compare(shown[name], expected[name])
            if not match.good:
                faults[name] = match
        return faults, expected

    def _step_tolerance(self, name: str, stop: Collection[str]) -> Tolerance:
        nodes = (self.subject.nodes[number] for number in self.subject.behind([name], stop))
        return self.tolerance.for_a_step(any(node.op_type.startswith(_ROUNDING) for node in nodes))

    def _faulty_node(self, stored: list[str], shown: Values) -> Difference | None:
        suspects, expected = self._own_faults(shown)
        if not suspects:
            return None
        inside = {name: self._written(self.subject.behind([name], shown)) for name in suspects}
        opened = self._show([*stored, *(x for names in inside.values() for x in names)])
        faults, _ = self._own_faults(opened)
        # A slight fault is the cause only if there is no plain one.
        for name, match in sorted(
            suspects.items(), key=lambda x: x[1].error < self.tolerance.limit
        ):
            if culprit := next((x for x in inside[name] if x in faults), None):
                return self._difference(culprit, "node", faults[culprit], name)
            # Every node is right by itself. If the value is still off, rounding has made it so.
            if self._step_tolerance(name, shown).compare(opened[name], expected[name]).good:
                return self._difference(name, "fusion", match)
        return None

    def _differences(self, shown: Values) -> dict[str, Match]:
        """Against the reference's own run, from the same random numbers."""
        names = self._in_order(shown)
        if not names:
            return {}
        expected = self.oracles.run(self.feeds, names, _tensors(shown, self.subject.random))
        matches = {name: self.tolerance.compare(shown[name], expected[name]) for name in names}
        return {name: match for name, match in matches.items() if not match.good}

    def _recurs(self, differences: dict[str, Match]) -> bool:
        """Whether each output is about as wrong as it was, so that no greater fault has hidden."""
        return all(
            name in differences and error <= _AS_WRONG * differences[name].error
            for name, error in self.errors.items()
        )

    def _inherited(self, shown: Values) -> Difference | None:
        """For when no kernel is wrong by itself, and the result is wrong all the same."""
        differences = self._differences(shown)
        if not self._recurs(differences):
            return None
        name, match = next(iter(differences.items()))
        inside = self.subject.behind([name], shown)
        tie = not is_float(shown[name]) or any(self._takes_a_step(x, shown) for x in inside)
        return self._difference(name, "tie" if tie else "accumulation", match)

    def _takes_a_step(self, number: int, shown: Values) -> bool:
        """Comparisons that only make a mask or a shape are exact, so they do not count."""
        subject, node = self.subject, self.subject.nodes[number]
        if node.op_type == "Cast" or not node.op_type.startswith(_STEPS):
            return False
        sources = (x for each in subject.behind(node.output, shown) for x in subject.reads[each])
        return node.op_type.startswith(_ROUNDING) or any(is_float(shown.get(x)) for x in sources)

    def _by_cutting(self) -> Difference | None:
        subject = self.subject
        order = subject.behind(subject.outputs)
        found: dict[int, dict[str, Match]] = {}

        def differs(last: int) -> bool:
            later = {x for number in order[last + 1 :] for x in subject.reads[number]}
            later.update(subject.outputs)
            live = [x for x in self._written(order[: last + 1]) if x in later]
            found[last] = self._differences(self._show(live, whole=False)) if live else {}
            return bool(found[last])

        end = len(order) - 1
        if not differs(end) or not self._recurs(found[end]):
            return None
        last = bisect.bisect_left(range(end), True, key=differs)
        name, match = next(iter(found[last].items()))
        # Cuts cannot see past a tie, so it excuses nothing gross further on.
        slight = all(error < GROSS for output, error in self.errors.items() if output != name)
        if slight and self._op(name).startswith(_STEPS) and self._is_tie(name, match):
            return self._difference(name, "tie", match)
        gradual = self.tolerance.half and match.error < 2 * self.tolerance.limit
        return self._difference(name, "accumulation" if gradual else "fusion", match)

    def _is_tie(self, name: str, match: Match) -> bool:
        """Whether the reference changes as much when the node's operands move by a rounding."""
        operands = self.subject.reads[self.subject.producers[name]]
        exact = self.oracles.run(self.feeds, [name, *operands])
        generator, size = np.random.default_rng(0), self.tolerance.for_a_step(False).limit / 2
        for _ in range(_JITTERS):
            moved = {
                x: np.asarray(exact[x] * generator.normal(1, size, exact[x].shape), exact[x].dtype)
                for x in operands
                if is_float(exact[x])
            }
            other = self.oracles.run(self.feeds, [name], moved)[name]
            if self.tolerance.compare(other, exact[name]).error >= match.error:
                return True
        return False

    def _difference(self, name: str, cause: Cause, match: Match, end: str = "") -> Difference:
        """The kernel is the original run's. `end` is the stored value that `name` goes into."""
        nodes, producers = self.subject.nodes, self.subject.producers
        node = nodes[producers[name]]
        difference = Difference(node.name, node.op_type, cause, f"{name!r} {match.detail}")
        for each in (node, nodes[producers[end or name]]):
            if found := [x for x in self.original.dispatches or () if each.name in x.nodes]:
                dispatch = max(reversed(found), key=lambda x: x.metacommand)
                difference.kernel, difference.metacommand = dispatch.kernel, dispatch.metacommand
                difference.fused = list(dispatch.nodes)
                break
        return difference
