"""Walking decision trees, and coupling the probabilities of pairs of classes."""

import numpy as np
import pytest

from anygpu.ops.coupling import couple
from anygpu.ops.forests import Forest, Outcome, walk_forest
from tests.checking import build, check, kernels, random

FEATURES = 5
AT_MOST = Outcome.LESS | Outcome.EQUAL


def grown(groups, trees, columns, depth=4):
    """Full trees with every kind of test. Features often meet their whole thresholds."""
    generator, count = np.random.default_rng([groups, trees, columns]), groups * trees
    inner = 2**depth - 1
    below = 2 * np.arange(inner)[:, None] + [1, 2]
    tree = np.arange(count)[:, None, None]
    children = np.where(below < inner, tree * inner + below, ~(tree * (inner + 1) + below - inner))
    features, tests = (generator.integers(0, limit, count * inner) for limit in (FEATURES, 16))
    return Forest(
        np.column_stack([features, tests, children.reshape(-1, 2)]),
        generator.integers(-2, 3, count * inner).astype(float),
        generator.standard_normal((count * (inner + 1), columns)),
        np.arange(count).reshape(groups, trees) * inner,
        depth,
    )


def ladder(thresholds, test=AT_MOST):
    """One tree, whose leaf is the number of the first threshold that passes."""
    steps = np.arange(len(thresholds))
    onward = np.append(steps[1:], ~len(steps))
    branches = np.column_stack([steps * 0, steps * 0 + test, ~steps, onward])
    leaves = np.arange(len(steps) + 1.0)[:, None]
    return Forest(branches, np.array(thresholds, float), leaves, np.zeros((1, 1), int), len(steps))


def rows(count, dtype="float32"):
    x = np.rint(random(count, FEATURES, dtype=dtype) * 2)
    return np.where(x == 3, np.nan, np.where(x == -4, -np.inf, x))


def walked(device, forest, x, **options):
    graph, outputs = build(lambda x: walk_forest(x, forest, "sum"), [x])
    return device.compile(graph, outputs, **options).run({"x0": x})["y0"]


@pytest.mark.parametrize(
    ("count", "groups", "trees", "columns"),
    [(1, 1, 1, 1), (0, 1, 3, 1), (77, 3, 21, 1), (1, 1, 700, 3), (300, 1, 9, 35)],
)
def test_sizes(any_device, count, groups, trees, columns):
    forest = grown(groups, trees, columns)
    check(any_device, lambda x: walk_forest(x, forest, "sum"), rows(count), symbolic=[0])


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("trees", [1, 3])
def test_workgroups_that_are_almost_idle(device, count, trees):
    check(device, lambda x: walk_forest(x, grown(1, trees, 1), "sum"), rows(count))


@pytest.mark.parametrize("team", [1, 4, 16, 64, 256])
def test_every_team(device, team):
    forest, name = grown(2, 37, 3), f"forest team{team}"
    dispatches = check(device, lambda x: walk_forest(x, forest, "sum"), rows(131), prefer=name)
    assert [dispatch.kernel for dispatch in dispatches if "forest" in dispatch.kernel] == [name]


@pytest.mark.parametrize("how", ["sum", "min", "max"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ways_to_combine(device, how, dtype):
    check(device, lambda x: walk_forest(x, grown(1, 19, 2), how), rows(50, dtype))


def test_a_deep_tree(device):
    x = np.array([[-1], [0.5], [2500], [4998.5], [7000], [np.nan]], np.float32)
    assert walked(device, ladder(range(5000)), x).ravel().tolist() == [0, 1, 2500, 4999, 5000, 5000]


@pytest.mark.parametrize("test", [AT_MOST, Outcome.LESS, Outcome.EQUAL])
def test_thresholds_are_met_exactly(device, test):
    """Also those that float32 lacks, and subnormal ones."""
    thresholds = np.array([-1e300, -0.3, -1e-42, 0, 2.0**-140, 0.1, 0.7, 1, 1e300])
    near = np.clip(thresholds, -3e38, 3e38).astype(np.float32)
    infinity = np.float32(np.inf)
    x = np.r_[near, np.nextafter(near, infinity), np.nextafter(near, -infinity), infinity, -near]
    passes = {AT_MOST: np.less_equal, Outcome.LESS: np.less, Outcome.EQUAL: np.equal}[test]
    expected = np.c_[passes(x[:, None], thresholds), np.ones(len(x))].argmax(1)
    np.testing.assert_array_equal(
        walked(device, ladder(thresholds, test), x[:, None])[:, 0], expected
    )


@pytest.mark.parametrize("team", [1, 16])
def test_sums_are_rounded_once(device, team):
    forest, x = grown(1, 100, 3), rows(200)
    forest.leaves[:] = np.float32(0.01) * (forest.leaves > 0)
    result = walked(device, forest, x, prefer=f"forest team{team}")
    votes = np.rint(result.astype(float) * 100)
    assert len(np.unique(votes)) > 10
    np.testing.assert_array_equal(result, (votes * float(np.float32(0.01))).astype(np.float32))


@pytest.mark.parametrize(("count", "classes"), [(0, 3), (9, 2), (300, 3), (20, 26)])
def test_coupling(any_device, count, classes):
    pairs = 1 / (1 + np.exp(2 * random(count, classes * (classes - 1) // 2)))
    dispatches = check(any_device, lambda x: couple(x, classes), pairs, symbolic=[0])
    assert not count or kernels(dispatches) == ["couple"]


def test_coupling_finds_consistent_probabilities(device):
    p = np.array([0.1, 0.2, 0.3, 0.4], np.float32)
    first, second = (p[x] for x in np.triu_indices(4, 1))
    pairs = (first / (first + second))[None]
    graph, outputs = build(lambda x: couple(x, 4), [pairs])
    # It stops once the slopes are below 0.005 / 4.
    np.testing.assert_allclose(device.compile(graph, outputs)(x0=pairs)["y0"][0], p, atol=2e-3)
