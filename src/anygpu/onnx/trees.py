"""Checks the decision trees of an ONNX node, and lays them out as a `Forest`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anygpu import limits
from anygpu.errors import ModelError
from anygpu.ir.dtypes import Array
from anygpu.onnx.bounds import check_elements
from anygpu.ops.forests import COMBINE, IDENTITY, Forest, Outcome

# In the order in which TreeEnsemble numbers them. NaN is unequal to everything.
TESTS = {
    "BRANCH_LEQ": Outcome.LESS | Outcome.EQUAL,
    "BRANCH_LT": Outcome.LESS,
    "BRANCH_GTE": Outcome.GREATER | Outcome.EQUAL,
    "BRANCH_GT": Outcome.GREATER,
    "BRANCH_EQ": Outcome.EQUAL,
    "BRANCH_NEQ": Outcome.LESS | Outcome.GREATER | Outcome.MISSING,
}


class Branches(NamedTuple):
    """A child is the number of a branch, or `~n` for leaf `n`."""

    features: Array
    tests: Array
    children: Array  # [branch, (true, false)]
    thresholds: Array


class Votes(NamedTuple):
    """Each gives a weight to a target when its leaf is reached."""

    leaves: Array
    targets: Array
    weights: Array


def columns(**lists: Sequence[Any] | Array) -> list[Array]:
    """Attributes that describe the same things, and so must be equally long."""
    (first, count), *others = ((name, len(items)) for name, items in lists.items())
    for name, length in others:
        if length != count:
            raise ModelError(f"it has {count} {first}, but {length} {name}")
    return [np.asarray(items, None if count else np.int64) for items in lists.values()]


def require_below(numbers: Array, limit: int, what: str) -> None:
    bad = numbers[(numbers < 0) | (numbers >= limit)]
    if bad.size:
        raise ModelError(f"its {what} include {bad[0]}, which is not from 0 to {limit - 1}")


def branches_of(
    features: Array, tests: Array, children: Array, thresholds: Array, missing_is_true: Array
) -> Branches:
    require_below(features, 2**31, "nodes_featureids")
    # Nothing equals NaN, so such a branch sends all numbers one way.
    unordered, unequal = np.isnan(thresholds), tests == TESTS["BRANCH_NEQ"]
    tests = np.where(unordered, np.where(unequal, tests | Outcome.EQUAL, 0), tests)
    tests = np.where(missing_is_true, tests | Outcome.MISSING, tests)
    return Branches(features, tests, children, np.where(unordered, 0.0, thresholds))


def with_sets(branches: Branches, sets: dict[int, Array]) -> Branches:
    """Make each of these branches a binary search for the members of its set."""
    features, tests, children, thresholds = (x.tolist() for x in branches)

    def search(at: int, members: Array) -> None:
        missing, middle = tests[at] & Outcome.MISSING, len(members) // 2
        if len(members) < 2:
            tests[at], thresholds[at] = missing | Outcome.EQUAL * len(members), members.sum()
            return
        halves = [len(tests), len(tests) + 1]
        for column in (features, tests, children, thresholds):
            column += [column[at]] * 2
        tests[at], children[at], thresholds[at] = Outcome.LESS, halves, members[middle]
        search(halves[0], members[:middle])
        search(halves[1], members[middle:])

    for at, members in sets.items():
        search(at, np.unique(members))
    return Branches(*map(np.array, (features, tests, children, thresholds)))


def _levels(children: Array) -> list[Array]:
    """The branches, each in a later level than all that lead to it."""
    waiting = np.bincount(children[children >= 0], minlength=len(children))
    levels, level = [], np.flatnonzero(waiting == 0)
    while level.size:
        levels.append(level)
        below, counts = np.unique(children[level], return_counts=True)
        below, counts = below[below >= 0], counts[below >= 0]
        waiting[below] -= counts
        level = below[waiting[below] == 0]
    if waiting.any():
        raise ModelError("its branches form a cycle, so a path through a tree never ends")
    return levels


def _only_targets(
    children: Array, levels: list[Array], roots: Array, votes: Votes, leaves: int
) -> Array | None:
    """The target of each tree, if none has several. That is how boosting treats classes."""
    # The leaves follow the branches backwards, so that `~n` indexes them.
    low = np.full(len(children) + leaves, np.iinfo(np.int64).max)
    high = np.zeros_like(low)
    np.minimum.at(low, ~votes.leaves, votes.targets)
    np.maximum.at(high, ~votes.leaves, votes.targets)
    for level in reversed(levels):
        low[level], high[level] = low[children[level]].min(1), high[children[level]].max(1)
    return None if (low[roots] < high[roots]).any() else high[roots]


def forest_of(
    branches: Branches, roots: Array, votes: Votes, leaves: int, targets: int, how: str
) -> Forest:
    """A target that a leaf has no weight for gets the identity of `how`."""
    if not roots.size:
        raise ModelError("it has no trees")
    levels = _levels(branches.children)
    only = _only_targets(branches.children, levels, roots, votes, leaves)
    if targets > limits.MOST_TARGETS:
        raise ModelError(f"it has {targets:,} targets, but the limit is {limits.MOST_TARGETS:,}")
    check_elements([leaves if only is None else roots.size, targets], limits.MOST_TABLE_ELEMENTS)
    weights = np.full((leaves + 1, targets if only is None else 1), IDENTITY[how])
    places = votes.leaves * targets + votes.targets if only is None else votes.leaves
    COMBINE[how].at(weights.reshape(-1), places, votes.weights)

    groups = [roots] if only is None else [roots[only == target] for target in range(targets)]
    padded = np.full((len(groups), max(map(len, groups))), ~leaves)  # the leaf with no weights
    for row, group in zip(padded, groups, strict=True):
        row[: len(group)] = group

    table = np.column_stack([branches.features, branches.tests, branches.children])
    if not len(table):  # each tree is only a leaf, but a kernel needs something to bind
        return Forest(np.zeros((1, 4), int), np.zeros(1), weights, padded, 0)
    return Forest(table, branches.thresholds, weights, padded, len(levels))
