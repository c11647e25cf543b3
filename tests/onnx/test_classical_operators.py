"""The domain ai.onnx.ml against ONNX Runtime, in forms that skl2onnx never writes."""

import re

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, parser

import anygpu
from anygpu import InputError, ModelError
from anygpu.onnx.trees import TESTS
from anygpu.session.cpu import provider
from tests.checking import assert_close
from tests.onnx.cases import Case, build, each, integers, normal, open_session, uniform

X = normal(9, 4)
WHOLE = np.where(normal(40, 4) > 1.2, np.nan, integers(-2, 3, 40, 4)).astype("float32")
WORDS = np.array([["a", "é"], ["c", "zz"]], object)
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]


class Ml(Case):
    def __init__(self, op, *inputs, version=3, **attributes):
        outputs = 2 if op.endswith("Classifier") else 1
        super().__init__(f"ai.onnx.ml.{op}", *inputs, outputs=outputs, **attributes)
        self.version = version

    def build(self):
        model, feeds = super().build()
        model.opset_import[1].version = self.version
        return model, feeds


def numbers(count, seed=0):
    return normal(count, seed=seed).tolist()


def tensor(items, dtype="float32"):
    return numpy_helper.from_array(np.array(items, dtype))


def nodes(prefix, ids, *, positive=False, **changes):
    """Six trees of two branches, one for each mode. Each leaf has a weight for each of `ids`."""
    weights = normal(18 * len(ids))
    return {
        "nodes_treeids": np.repeat(range(6), 5).tolist(),
        "nodes_nodeids": [0, 1, 2, 3, 4] * 6,
        "nodes_modes": [x for mode in TESTS for x in (mode, mode, "LEAF", "LEAF", "LEAF")],
        "nodes_featureids": integers(0, 4, 30).tolist(),
        "nodes_values": integers(-1, 2, 30, dtype="float32").tolist(),
        "nodes_truenodeids": [1, 3, 0, 0, 0] * 6,
        "nodes_falsenodeids": [2, 4, 0, 0, 0] * 6,
        "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0] * 6,
        f"{prefix}_treeids": np.repeat(range(6), 3 * len(ids)).tolist(),
        f"{prefix}_nodeids": np.repeat([2, 3, 4] * 6, len(ids)).tolist(),
        f"{prefix}_ids": ids * 18,
        f"{prefix}_weights": (abs(weights) / 10 if positive else weights).tolist(),
    } | changes


def regressor(x=WHOLE, ids=(0, 2), **changes):
    return Ml(
        "TreeEnsembleRegressor", x, **nodes("target", list(ids), **{"n_targets": 3} | changes)
    )


def classifier(ids, labels, **changes):
    changes["classlabels_strings" if isinstance(labels[0], str) else "classlabels_int64s"] = labels
    return Ml("TreeEnsembleClassifier", WHOLE, **nodes("class", ids, **changes))


def ensemble(x=WHOLE, **changes):
    attributes = {
        "tree_roots": [0, 2],
        "nodes_modes": tensor([6, 2, 6], "uint8"),
        "nodes_featureids": [0, 1, 2],
        "nodes_splits": tensor([0, 1, 0], x.dtype),
        "nodes_truenodeids": [1, 0, 3],
        "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [2, 1, 4],
        "nodes_falseleafs": [1, 1, 1],
        "nodes_missing_value_tracks_true": [1, 0, 0],
        "membership_values": tensor([2, -2, 0, 7, 5, np.nan, 1, np.nan], x.dtype),
        "leaf_targetids": [0, 1, 0, 1, 0],
        "leaf_weights": tensor(numbers(5), x.dtype),
        "n_targets": 2,
    }
    return Ml("TreeEnsemble", x, version=5, **attributes | changes)


def machine(classes, kernel="RBF", probabilities=False, **changes):
    pairs = classes * (classes - 1) // 2
    attributes = {
        "classlabels_ints": list(range(3, 3 + classes)),
        "vectors_per_class": [2] * classes,
        "support_vectors": numbers(8 * classes),
        "coefficients": numbers(2 * classes * (classes - 1), 1),
        "rho": (normal(pairs, seed=2) / 9).tolist(),
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
    }
    if probabilities:
        attributes |= {"prob_a": numbers(pairs, 3), "prob_b": numbers(pairs, 4)}
    return Ml("SVMClassifier", X, **attributes | changes)


@each(
    *(regressor(aggregate_function=how) for how in ("SUM", "AVERAGE", "MIN", "MAX")),
    *(regressor(post_transform=name) for name in TRANSFORMS[1:]),
    regressor(ids=[0], n_targets=1, positive=True, post_transform="PROBIT"),
    regressor(ids=[0, 1, 2], base_values=numbers(3), aggregate_function="MAX"),
    regressor(
        WHOLE.astype("float64") + 1e-12,
        nodes_values=None,
        nodes_values_as_tensor=tensor(integers(-1, 2, 30) + 1e-12, "float64"),
        target_weights=None,
        target_weights_as_tensor=tensor(numbers(36), "float64"),
        ids=[0, 1],
        n_targets=2,
        base_values_as_tensor=tensor(numbers(2), "float64"),
    ),
    classifier([0, 1, 2], ["a", "b", "é"], base_values=numbers(3), post_transform="SOFTMAX"),
    classifier([0], [5, 7], positive=True),
    classifier([1], [5, 7], post_transform="LOGISTIC"),
    *(classifier([0], [5, 7], base_values=[0.2], post_transform=name) for name in TRANSFORMS[:3]),
    ensemble(),
    ensemble(aggregate_function=0),
    ensemble(WHOLE.astype("float64"), aggregate_function=2, leaf_targetids=[0, 0, 0, 1, 1]),
)
def test_trees(case, device):
    case.check(device)


def test_post_transform_1_is_softmax(device):
    """As the specification says. ONNX Runtime takes it for LOGISTIC."""
    powers = np.exp(ensemble().expected(*ensemble().build())[0])
    assert_close(ensemble(post_transform=1).run(device)[0], powers / powers.sum(1, keepdims=True))


def test_trees_that_are_only_a_leaf(device):
    lists = ("nodeids", "featureids", "truenodeids", "falsenodeids")
    case = Ml(
        "TreeEnsembleRegressor",
        X,
        **{f"nodes_{name}": [0, 0] for name in lists},
        nodes_treeids=[4, 9],
        nodes_modes=["LEAF"] * 2,
        nodes_values=[0.0] * 2,
        target_treeids=[9, 4],
        target_nodeids=[0, 0],
        target_ids=[0, 0],
        target_weights=[0.5, 2.0],
        n_targets=2,
        base_values=[1.0, 7.0],
    )
    assert case.run(device)[0].tolist() == [[3.5, 7.0]] * len(X)


LINE = {"coefficients": numbers(4), "intercepts": [0.1], "classlabels_ints": [5, 7]}
SUPPORT = {"n_supports": 3, "support_vectors": numbers(12), "kernel_params": [0.3, 0.5, 2.0]}


@each(
    *(Ml("LinearClassifier", X, **LINE, post_transform=name) for name in TRANSFORMS[:2]),
    Ml("LinearRegressor", X, coefficients=numbers(8), targets=2, post_transform="SOFTMAX"),
    *(machine(3, kernel) for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")),
    machine(2),
    machine(2, probabilities=True),
    machine(4, probabilities=True),
    Ml("SVMRegressor", X, coefficients=numbers(4), rho=[0.5], kernel_params=[0.0] * 3),
    Ml("SVMRegressor", X, **SUPPORT, coefficients=numbers(3), rho=[0.1], one_class=1),
)
def test_linear_models_and_machines(case, device):
    case.check(device)


@each(
    Ml("Scaler", integers(-9, 9, 5, 4), offset=numbers(4), scale=numbers(4, 1)),
    *(Ml("Normalizer", X * (X[:, :1] > 0), norm=norm) for norm in ("MAX", "L1", "L2")),
    Ml("Imputer", WHOLE, imputed_value_floats=numbers(4), replaced_value_float=np.nan),
    Ml("Imputer", integers(0, 3, 5, 4), imputed_value_int64s=[9], replaced_value_int64=1),
    Ml("FeatureVectorizer", X, uniform(0, 1, 9, 2), inputdimensions=[3, 4]),
    Ml("OneHotEncoder", X * 2, cats_int64s=[2, -1, 0]),
    Ml("OneHotEncoder", integers(0, 2, 5), cats_int64s=[1, 0], zeros=0),
    Ml("LabelEncoder", integers(-4, 9, 50), keys_int64s=[5, -2, 0], values_floats=numbers(3)),
    Ml(
        "LabelEncoder",
        integers(-4, 9, 50) << 40,
        keys_int64s=[key << 40 for key in (5, -2, 0, 1, 7)],
        values_int64s=[1, 2, 3, 4, 1 << 50],
    ),
    Ml(
        "LabelEncoder",
        -WHOLE,
        version=4,
        keys_tensor=tensor([np.nan, 0, -2]),
        values_tensor=tensor([1, 2, 3], "int64"),
        default_tensor=tensor([9], "int64"),
    ),
)
def test_features(case, device):
    case.check(device)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_pairwise_distances(device, metric):
    Case("com.microsoft.CDist", X, normal(5, 4), metric=metric).check(device)


@pytest.mark.parametrize(("state", "loops"), [("Identity", False), ("Neg", True)])
def test_a_scan_runs_at_once_unless_its_state_changes(device, state, loops):
    body = parser.parse_graph(
        f"""body (float[N, 4] x, float[4] row) => (float[N, 4] next, float[N] distance) {{
            next = {state}(x)
            difference = Sub(x, row)
            distance = ReduceL1 <axes = [1], keepdims = 0> (difference)
        }}"""
    )
    case = Case("Scan", X, normal(20, 4), outputs=2, opset=13, body=body, num_scan_inputs=1)
    model, feeds = case.build()
    case.compare(session := open_session(model, device), model, feeds)
    assert (len(session.report().dispatches) >= 20) == loops


@pytest.fixture(params=["with", "without"])
def either_way(request, monkeypatch):
    """With ONNX Runtime installed, and as if it were not."""
    if request.param == "without":
        monkeypatch.setattr(provider, "onnxruntime", lambda: None)


@each(
    Ml("LabelEncoder", WORDS, keys_strings=["é", "a"], values_floats=[0.5, 2.0]),
    Ml("LabelEncoder", WHOLE, version=4, keys_floats=[np.nan, 1.0], values_strings=["none", "one"]),
    Ml("LabelEncoder", WORDS, version=1, classes_strings=["c", "a"]),
    Ml("CategoryMapper", WORDS, cats_strings=["c", "é"], cats_int64s=[4, 6]),
    Ml("CategoryMapper", integers(3, 7, 9), cats_strings=["c", "é"], cats_int64s=[4, 6]),
    Ml("OneHotEncoder", WORDS, cats_strings=["c", "é", "a"]),
    Case("Concat", WORDS, WORDS[::-1].copy(), axis=1),
    Case("Cast", np.array(["12", "-3"], object), to=TensorProto.INT64),
)
def test_strings_are_no_fallback(case, device, either_way):
    case.check(device)


@pytest.mark.parametrize("labels", [[5, 7, 1 << 40], ["a", "b", "é"]])
def test_labels_and_maps_need_no_feature_of_the_device(any_device, either_way, labels):
    case, text = classifier([0, 1, 2], labels), isinstance(labels[0], str)
    names = {"classlabels_strings" if text else "classlabels_int64s": labels}
    steps = [
        *case.build()[0].graph.node,
        helper.make_node("Cast", ["y0"], ["cast"], to=8 if text else 7),
        helper.make_node("Identity", ["cast"], ["label"]),
        helper.make_node("ZipMap", ["y1"], ["zipped"], domain="ai.onnx.ml", **names),
        helper.make_node("Identity", ["zipped"], ["maps"]),
    ]
    model, feeds = build(steps, {"x0": WHOLE}, ["label", "maps"])
    session = open_session(model, any_device)
    label, maps = session.run(feeds).values()
    right, scores = case.expected(*case.build())
    assert (label.dtype, label.tolist()) == (right.dtype, right.tolist())
    assert maps == [pytest.approx(dict(zip(labels, row, strict=True)), abs=1e-6) for row in scores]
    assert {type(score) for score in maps[0].values()} == {float}
    assert not session.report().fallbacks


def test_trees_run_on_numpy_without_onnxruntime(monkeypatch):
    monkeypatch.setattr(provider, "onnxruntime", lambda: None)
    classifier([0, 1, 2], ["a", "b", "c"]).check(anygpu.Device("cpu"))


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (regressor(nodes_truenodeids=[1, 0, 0, 0, 0] * 6), ModelError, "form a cycle"),
        (
            regressor(nodes_truenodeids=[1, 9, 0, 0, 0] * 6),
            ModelError,
            "node 9, which tree 0 lacks",
        ),
        (regressor(nodes_nodeids=[0, 1, 2, 3, 3] * 6), ModelError, "two nodes with the id 3"),
        (regressor(nodes_values=[0.0]), ModelError, "30 nodes_treeids, but 1 nodes_values"),
        (regressor(nodes_modes=["FORK"] * 30), ModelError, "nodes_modes include 'FORK'"),
        (regressor(nodes_featureids=[-1] * 30), ModelError, "nodes_featureids include -1"),
        (regressor(nodes_featureids=[4] * 30), InputError, "read feature 4"),
        (regressor(ids=[3]), ModelError, "targets or classes include 3"),
        (regressor(base_values=[1.0, 2.0]), ModelError, "2 base_values for 3 scores"),
        (ensemble(nodes_trueleafs=[0, 0, 1]), ModelError, "form a cycle"),
        (ensemble(nodes_falsenodeids=[2, 1, 5]), ModelError, "ids of leaves include 5"),
        (ensemble(tree_roots=[3]), ModelError, "tree_roots include 3"),
        (ensemble(membership_values=None), ModelError, "0 sets for 2 branches"),
        (machine(3, rho=[0.0]), ModelError, "3 numbers in rho, but has 1"),
        (machine(3, vectors_per_class=[2, 2, 1]), ModelError, "12 coefficients do not fit"),
        (Ml("LinearClassifier", normal(2, 5), **LINE), InputError, "takes 4 features"),
        (Ml("Scaler", X, scale=numbers(3)), InputError, "3 numbers in scale"),
        (Ml("OneHotEncoder", X, cats_int64s=[0], zeros=0), InputError, "does not know"),
        (Ml("OneHotEncoder", WORDS, cats_strings=["a"], zeros=0), InputError, "not know: 'é'"),
        (Ml("ZipMap", X, classlabels_int64s=[1]), InputError, "1 class labels"),
    ],
)
def test_errors_name_the_node_and_the_cause(device, case, error, message):
    with pytest.raises(error, match=f"{case.op}_0.*{re.escape(message)}"):
        case.run(device)
