"""Ensembles of decision trees, as tables that a row walks from each root to a leaf."""

import enum
from dataclasses import dataclass

import numpy as np

from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array, DType
from anygpu.ir.graph import Kind, Op, Value
from anygpu.ops import views

COMBINE = {"sum": np.add, "min": np.minimum, "max": np.maximum}
IDENTITY = {"sum": 0.0, "min": np.inf, "max": -np.inf}


class Outcome(enum.IntFlag):
    """How a feature compares with a threshold. A test is the set that takes the true branch."""

    LESS = 1
    EQUAL = 2
    GREATER = 4
    MISSING = 8


@dataclass(frozen=True)
class Forest:
    """A child or a root is the number of a branch, or `~n` for leaf `n`. There are no cycles."""

    branches: Array  # [branch, (feature, test, true child, false child)]
    thresholds: Array  # [branch], none of them NaN
    leaves: Array  # [leaf, column]
    roots: Array  # [group, tree]; each group of trees has columns of its own in the result
    depth: int  # no path has more branches


def _leaves_reached(x: Array, branches: Array, thresholds: Array, root: int) -> Array:
    at = np.full(len(x), root)
    rows = np.flatnonzero(at >= 0)
    while rows.size:
        feature, test, if_true, if_false = branches[at[rows]].T
        number, threshold = x[rows, feature], thresholds[at[rows]]
        outcome = np.select(
            [number < threshold, number == threshold, number > threshold],
            [Outcome.LESS, Outcome.EQUAL, Outcome.GREATER],
            Outcome.MISSING,
        )
        at[rows] = np.where(test & outcome, if_true, if_false)
        rows = rows[at[rows] >= 0]
    return ~at


def _forest(
    x: Array, branches: Array, thresholds: Array, leaves: Array, roots: Array, how: str, **_: float
) -> Array:
    result = np.full((len(x), len(roots), leaves.shape[1]), IDENTITY[how])
    for (group, _), root in np.ndenumerate(roots):
        reached = leaves[_leaves_reached(x, branches, thresholds, root)]
        result[:, group] = COMBINE[how](result[:, group], reached)
    return result


# Its inputs are x[row, feature] and the tables of a `Forest`, and its result is [row, group,
# column]. A sum is rounded once, so that classes with equally many votes tie. The attributes
# `depth` and `bound`, which no finite sum exceeds, are for the kernel.
FOREST = Op("forest", Kind.KERNEL, _forest)


def _narrowed(forest: Forest, dtype: DType) -> tuple[Array, Array]:
    """Branches and thresholds that send every number of `dtype` the way that the forest's do."""
    with np.errstate(over="ignore"):
        thresholds = forest.thresholds.astype(dtype)
    branches = forest.branches.astype(dtypes.int32)
    tests = branches[:, 1]
    meeting = np.select(
        [thresholds < forest.thresholds, thresholds > forest.thresholds],
        [Outcome.LESS, Outcome.GREATER],
        Outcome.EQUAL,
    )
    branches[:, 1] = np.where(tests & meeting, tests | Outcome.EQUAL, tests & ~Outcome.EQUAL)
    return branches, thresholds


def walk_forest(x: Value, forest: Forest, how: str) -> Value:
    """Combine the leaves that each row of a float32 or float64 matrix reaches."""
    graph, last = x.graph, int(forest.branches[:, 0].max())
    message = f"its trees read feature {last}, but its input is {list(x.shape)}"
    graph.guards.require_at_most(last + 1, x.shape[1], message)
    tables = (
        *_narrowed(forest, x.dtype),
        forest.leaves.astype(x.dtype),
        forest.roots.astype(dtypes.int32),
    )
    inputs = [x, *map(graph.constant, tables)]
    rows, groups, columns = x.shape[0], len(forest.roots), forest.leaves.shape[1]
    largest = np.abs(forest.leaves[np.isfinite(forest.leaves)]).max(initial=0)
    attrs = {"how": how, "depth": forest.depth, "bound": float(largest) * forest.roots.shape[1]}
    result = graph.add(FOREST, inputs, x.dtype, (rows, groups, columns), **attrs)
    return views.reshape(result, (rows, groups * columns))
