"""Random forests and boosted trees."""

from dataclasses import dataclass

import numpy as np

from anygpu import ops
from anygpu.errors import ModelError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Value
from anygpu.onnx import scores, trees
from anygpu.onnx.operators.convolution import Ints
from anygpu.onnx.registry import Context, choose, grouped, operator
from anygpu.onnx.scores import ML, Floats, Strings
from anygpu.ops.forests import IDENTITY, walk_forest

# In the order in which TreeEnsemble numbers them.
_AGGREGATES = {"AVERAGE": "sum", "SUM": "sum", "MIN": "min", "MAX": "max"}
_MEMBER = len(trees.TESTS)
_LEAF = -1


def _either(floats: Floats, tensor: Array | None) -> Array:
    return np.array(floats if tensor is None else tensor, np.float64).ravel()


def _aggregate(
    x: Value,
    branches: trees.Branches,
    roots: Array,
    votes: trees.Votes,
    shape: tuple[int, int],
    function: str,
) -> Value:
    """`shape` counts the leaves and the targets. A target that gets no weight is 0."""
    how = choose("aggregate_function", function, _AGGREGATES)
    if shape[1] < 1:
        raise ModelError(f"it has {shape[1]} targets")
    trees.require_below(votes.targets, shape[1], "ids of targets or classes")
    x = scores.as_rows(x, x.dtype if x.dtype == dtypes.float64 else dtypes.float32)
    result = walk_forest(x, trees.forest_of(branches, roots, votes, *shape, how), how)
    if how != "sum":
        return ops.where(ops.equal(result, IDENTITY[how]), 0, result)
    return result / len(roots) if function == "AVERAGE" else result


class _Names:
    """Finds nodes by the id of their tree and their id in it."""

    def __init__(self, tree_ids: Array, node_ids: Array) -> None:
        keys = self._keys(tree_ids, node_ids)
        self._order = np.argsort(keys, kind="stable")
        self._sorted = keys[self._order]
        for at in self._order[1:][np.diff(self._sorted) == 0][:1]:
            raise ModelError(f"tree {tree_ids[at]} has two nodes with the id {node_ids[at]}")

    @staticmethod
    def _keys(tree_ids: Array, node_ids: Array) -> Array:
        trees.require_below(tree_ids, 2**31, "ids of trees")
        trees.require_below(node_ids, 2**32, "ids of nodes")
        keys: Array = tree_ids.astype(np.int64) << 32 | node_ids
        return keys

    def find(self, tree_ids: Array, node_ids: Array, what: str) -> Array:
        keys = self._keys(tree_ids, node_ids)
        places = np.searchsorted(self._sorted, keys).clip(max=len(self._sorted) - 1)
        for at in np.flatnonzero(self._sorted[places] != keys)[:1]:
            raise ModelError(f"{what} names node {node_ids[at]}, which tree {tree_ids[at]} lacks")
        return np.asarray(self._order[places])


@dataclass(frozen=True)
class Nodes:
    """Trees as opsets 1 and 3 write them: branches and leaves in one list, named by ids."""

    nodes_treeids: Ints
    nodes_nodeids: Ints
    nodes_modes: Strings
    nodes_featureids: Ints
    nodes_truenodeids: Ints
    nodes_falsenodeids: Ints
    nodes_values: Floats = ()
    nodes_values_as_tensor: Array | None = None
    nodes_missing_value_tracks_true: Ints = ()
    nodes_hitrates: Floats = ()  # only a hint for speed
    nodes_hitrates_as_tensor: Array | None = None

    def _tests(self) -> list[int]:
        known = {"LEAF": _LEAF} | {name: test.value for name, test in trees.TESTS.items()}
        for mode in sorted(set(self.nodes_modes) - known.keys()):
            raise ModelError(f"its nodes_modes include {mode!r}, which is none of {list(known)}")
        return [known[mode] for mode in self.nodes_modes]

    def aggregate(self, x: Value, votes: list[Array], targets: int, function: str) -> Value:
        """`votes` has the ids of the trees, the leaves and the targets, and then the weights."""
        missing = self.nodes_missing_value_tracks_true or np.zeros(len(self.nodes_modes))
        tree_ids, node_ids, tests, features, if_true, if_false, thresholds, missing = trees.columns(
            nodes_treeids=self.nodes_treeids,
            nodes_nodeids=self.nodes_nodeids,
            nodes_modes=self._tests(),
            nodes_featureids=self.nodes_featureids,
            nodes_truenodeids=self.nodes_truenodeids,
            nodes_falsenodeids=self.nodes_falsenodeids,
            nodes_values=_either(self.nodes_values, self.nodes_values_as_tensor),
            nodes_missing_value_tracks_true=missing,
        )
        if not tests.size:
            raise ModelError("it has no trees")
        names, leaf, branch = _Names(tree_ids, node_ids), tests == _LEAF, tests != _LEAF
        numbers = np.where(leaf, -np.cumsum(leaf), np.cumsum(branch) - 1)
        children = np.column_stack(
            [names.find(tree_ids[branch], ids[branch], "a branch") for ids in (if_true, if_false)]
        )
        branches = trees.branches_of(
            features[branch], tests[branch], numbers[children], thresholds[branch], missing[branch]
        )

        # A tree starts at the first of its nodes that no branch leads to.
        order = np.argsort(np.bincount(children.ravel(), minlength=len(tests)) > 0, kind="stable")
        roots = numbers[order[np.unique(tree_ids[order], return_index=True)[1]]]

        # Old exporters also gave weights to branches, where they never count.
        voters = numbers[names.find(votes[0], votes[1], "a weight")]
        counted = trees.Votes(*(column[voters < 0] for column in (~voters, *votes[2:])))
        return _aggregate(x, branches, roots, counted, (int(leaf.sum()), targets), function)


def _plus_base(total: Value, base: Array) -> Value:
    if base.size not in (0, 1, total.shape[1]):
        raise ModelError(f"it has {base.size} base_values for {total.shape[1]} scores")
    return total + total.graph.constant(base, total.dtype) if base.size else total


@operator("TreeEnsembleRegressor", domain=ML)
@grouped
def tree_ensemble_regressor(
    x: Value,
    *,
    nodes: Nodes,
    target_treeids: Ints,
    target_nodeids: Ints,
    target_ids: Ints,
    target_weights: Floats = (),
    target_weights_as_tensor: Array | None = None,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    post_transform: str = "NONE",
    context: Context,
) -> Value:
    votes = trees.columns(
        target_treeids=target_treeids,
        target_nodeids=target_nodeids,
        target_ids=target_ids,
        target_weights=_either(target_weights, target_weights_as_tensor),
    )
    total = nodes.aggregate(x, votes, n_targets, aggregate_function)
    total = _plus_base(total, _either(base_values, base_values_as_tensor))
    return scores.as_declared(scores.transformed(total, post_transform), context)


@operator("TreeEnsembleClassifier", domain=ML)
@grouped
def tree_ensemble_classifier(
    x: Value,
    *,
    nodes: Nodes,
    class_treeids: Ints,
    class_nodeids: Ints,
    class_ids: Ints,
    class_weights: Floats = (),
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Ints = (),
    classlabels_strings: Strings = (),
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    post_transform: str = "NONE",
    context: Context,
) -> tuple[Value, Value]:
    classes = scores.class_count(classlabels_int64s, classlabels_strings)
    weights = _either(class_weights, class_weights_as_tensor)
    base = _either(base_values, base_values_as_tensor)
    votes = trees.columns(
        class_treeids=class_treeids,
        class_nodeids=class_nodeids,
        class_ids=class_ids,
        class_weights=weights,
    )
    # Of two classes, exporters score only the second, though mostly under the first one's id.
    scored = np.unique(votes[2]).tolist() if classes == 2 else None
    lone, is_probability = scored == [0], bool((weights >= 0).all())
    total = nodes.aggregate(x, votes, 1 if lone else classes, "SUM")
    total = _plus_base(total, base[:1] if lone else base)

    # The weights are float32 fractions, whose votes tie only once the sum is rounded like them.
    rounded = ops.cast(total, dtypes.float32)
    deciding = rounded[:, 1:] if scored == [1] else rounded
    winner = scores.best_class(deciding, np.inf if classes == 1 else is_probability / 2)
    if lone:
        result = scores.both_classes(total, post_transform, is_probability=is_probability)
    else:
        result = scores.transformed(total, post_transform)
    return scores.label(winner, classlabels_int64s), scores.as_declared(result, context)


def _sets(modes: Array, values: Array | None) -> dict[int, Array]:
    """The members for each branch that tests for them. NaN ends each set."""
    values, owners = _either((), values), np.flatnonzero(modes == _MEMBER).tolist()
    parts = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    sets = [part[~np.isnan(part)] for part in parts if part.size]
    if len(sets) != len(owners):
        raise ModelError(f"its membership_values hold {len(sets)} sets for {len(owners)} branches")
    return dict(zip(owners, sets, strict=True))


@operator("TreeEnsemble", domain=ML, since=5)
def tree_ensemble(
    x: Value,
    *,
    tree_roots: Ints,
    nodes_modes: Array,
    nodes_featureids: Ints,
    nodes_splits: Array,
    nodes_truenodeids: Ints,
    nodes_trueleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_falseleafs: Ints,
    leaf_targetids: Ints,
    leaf_weights: Array,
    n_targets: int = 1,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_hitrates: Array | None = None,
    membership_values: Array | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Value:
    modes, features, thresholds, missing, *links = trees.columns(
        nodes_modes=nodes_modes,
        nodes_featureids=nodes_featureids,
        nodes_splits=_either((), nodes_splits),
        nodes_missing_value_tracks_true=nodes_missing_value_tracks_true or nodes_modes * 0,
        nodes_truenodeids=nodes_truenodeids,
        nodes_falsenodeids=nodes_falsenodeids,
        nodes_trueleafs=nodes_trueleafs,
        nodes_falseleafs=nodes_falseleafs,
    )
    targets, weights = trees.columns(leaf_targetids=leaf_targetids, leaf_weights=leaf_weights)
    ids, is_leaf = np.column_stack(links[:2]), np.column_stack(links[2:]) != 0
    roots = np.array(tree_roots, np.int64)
    trees.require_below(modes, _MEMBER + 1, "nodes_modes")
    trees.require_below(roots, len(modes), "tree_roots")
    trees.require_below(ids[~is_leaf], len(modes), "ids of branches")
    trees.require_below(ids[is_leaf], len(targets), "ids of leaves")

    tests = np.array([*trees.TESTS.values(), 0])[modes]
    branches = trees.branches_of(features, tests, np.where(is_leaf, ~ids, ids), thresholds, missing)
    if sets := _sets(modes, membership_values):
        branches = trees.with_sets(branches, sets)
    votes = trees.Votes(np.arange(len(targets)), targets, weights)
    function = choose("aggregate_function", aggregate_function, dict(enumerate(_AGGREGATES)))
    total = _aggregate(x, branches, roots, votes, (len(targets), n_targets), function)
    transform = choose("post_transform", post_transform, dict(enumerate(scores.TRANSFORMS)))
    return ops.cast(scores.transformed(total, transform), x.dtype)
