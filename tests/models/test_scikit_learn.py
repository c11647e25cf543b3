"""Models that skl2onnx exports, against scikit-learn itself."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common import data_types
from sklearn import cluster, ensemble, linear_model, preprocessing, svm
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction import DictVectorizer
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

import anygpu
from tests.checking import random

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "ignore::FutureWarning"
)

TRAIN, TEST = random(300, 6), random(200, 6)
TARGET = TRAIN[:, 0] + TRAIN[:, 1] * TRAIN[:, 2] + random(300) / 2
LABELS = {
    "two": np.where(TARGET > 0, 7, 2),
    "named": np.array(["low", "médium", "high", "top"])[np.digitize(TARGET, [-0.7, 0, 0.7])],
}
FOREST = ensemble.RandomForestClassifier(random_state=0)
BOOSTED = ensemble.GradientBoostingClassifier(n_estimators=30, random_state=0)
LOGISTIC = make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression())


def exported(model, device, y=None, x=TRAIN, precision="model", **options):
    model = clone(model).fit(x, y)
    sample = None if "initial_types" in options else x[:1]
    proto = to_onnx(model, sample, target_opset={"": 21, "ai.onnx.ml": 3}, **options)
    return model, anygpu.Session(proto, device, precision, fallback=False)


def assert_classifies_alike(model, session, x, feeds=None):
    labels, maps = session.run(feeds or {"X": x}).values()
    assert labels.tolist() == model.predict(x).tolist()
    assert labels.dtype == (np.int64 if model.classes_.dtype.kind == "i" else object)
    assert {tuple(row) for row in maps} == {tuple(model.classes_.tolist())}
    np.testing.assert_allclose([[*row.values()] for row in maps], model.predict_proba(x), atol=1e-5)
    assert session.report().dispatches and not session.report().fallbacks


def name(model):
    return type(model[-1] if hasattr(model, "steps") else model).__name__


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("model", [FOREST, BOOSTED, LOGISTIC], ids=name)
def test_classifiers_at_any_batch_size(device, model, labels):
    model, session = exported(model, device, LABELS[labels])
    for x in (TEST, TEST[:1], TEST[:7], random(1500, 6)):
        assert_classifies_alike(model, session, x)
    labels, maps = session.run({"X": TEST[:0]}).values()
    assert (labels.shape, maps) == ((0,), [])


@pytest.mark.parametrize("labels", LABELS)
def test_tied_votes_go_to_the_first_class(device, labels):
    forest = clone(FOREST).set_params(n_estimators=30)
    model, session = exported(forest, device, LABELS[labels])
    best = np.sort(model.predict_proba(x := random(3000, 6)))
    assert (best[:, -1] == best[:, -2]).sum() > 20
    assert_classifies_alike(model, session, x)


@pytest.mark.parametrize(
    "model",
    [
        svm.SVC(probability=True, random_state=0),
        MLPClassifier(hidden_layer_sizes=[8], max_iter=30, random_state=0),
        KNeighborsClassifier(),
        GaussianNB(),
    ],
    ids=name,
)
def test_other_classifiers(device, model):
    model, session = exported(model, device, LABELS["named"])
    assert_classifies_alike(model, session, TEST)
    assert len(session.report().dispatches) < 20  # so no loop over the training samples


@pytest.mark.parametrize("model", [FOREST, BOOSTED, LOGISTIC], ids=name)
def test_float64(device, model):
    model, session = exported(model, device, LABELS["named"], TRAIN.astype(float))
    assert_classifies_alike(model, session, TEST.astype(float))


@pytest.mark.parametrize(
    "model",
    [
        ensemble.HistGradientBoostingClassifier(max_iter=10),
        make_pipeline(SimpleImputer(), *LOGISTIC),
    ],
    ids=name,
)
def test_missing_values(device, model):
    train, test = (np.where(random(*x.shape, seed=1) > 1, np.nan, x) for x in (TRAIN, TEST))
    assert_classifies_alike(*exported(model, device, LABELS["two"], train), test)


@pytest.mark.parametrize("model", [make_pipeline(PCA(4), FOREST), LOGISTIC], ids=name)
def test_fp16_changes_nothing(device, model):
    outputs = [
        exported(model, device, LABELS["two"], TRAIN * 1e5, precision)[1].run({"X": TEST * 1e5})
        for precision in ("model", "fp16")
    ]
    assert outputs[0]["output_probability"] == outputs[1]["output_probability"]


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        (ensemble.RandomForestRegressor(20, random_state=0), "float32"),
        (ensemble.GradientBoostingRegressor(random_state=0), "float64"),
        (linear_model.Ridge(), "float32"),
        (svm.SVR(), "float32"),
        (svm.OneClassSVM(), "float32"),
        (ensemble.IsolationForest(n_estimators=5, random_state=0), "float32"),
        (cluster.KMeans(3, random_state=0), "float32"),
    ],
    ids=lambda x: x if isinstance(x, str) else name(x),
)
def test_predictions(device, model, dtype):
    model, session = exported(model, device, TARGET, TRAIN.astype(dtype))
    result = session.run({"X": TEST.astype(dtype)})[session.outputs[0].name]
    assert result.dtype == session.outputs[0].dtype
    np.testing.assert_allclose(result.ravel(), model.predict(TEST.astype(dtype)), atol=2e-5)


def test_columns_of_categories(device):
    columns = [
        ("numbers", preprocessing.StandardScaler(), [0, 1, 2]),
        ("categories", preprocessing.OneHotEncoder(handle_unknown="ignore"), [3, 4]),
    ]
    pipeline = make_pipeline(ColumnTransformer(columns), linear_model.LogisticRegression())
    model, session = exported(pipeline, device, LABELS["two"], np.rint(TRAIN))
    assert_classifies_alike(model, session, np.rint(TEST * 2))


def test_strings_as_input(device):
    words = np.array([*"abcdéfghijkl"], object)
    train, test = (words[np.abs(x[:, :2]).astype(int)] for x in (TRAIN * 2, TEST * 3))
    pipeline = make_pipeline(preprocessing.OneHotEncoder(handle_unknown="ignore"), LOGISTIC[1])
    types = [("X", data_types.StringTensorType([None, 2]))]
    model, session = exported(pipeline, device, LABELS["named"], train, initial_types=types)
    assert_classifies_alike(model, session, test)


def test_a_map_as_input(device):
    rows = [{"a": a, "b": b} for a, b in TRAIN[:, :2].tolist()]
    kind = data_types.DictionaryType(data_types.StringTensorType(), data_types.FloatTensorType())
    pipeline = make_pipeline(DictVectorizer(), linear_model.LogisticRegression())
    model, session = exported(pipeline, device, LABELS["two"], rows, initial_types=[("X", kind)])
    row = {"b": 0.5, "unseen": 3.0}
    assert_classifies_alike(model, session, [row], {"X": row})


def test_an_imputer_whose_functions_import_an_older_opset(device):
    holed = np.where(random(20, 6) > 1, np.nan, TEST[:20])
    model = KNNImputer(n_neighbors=2).fit(TRAIN[:40])
    [y] = anygpu.Session(to_onnx(model, holed[:1]), device).run({"X": holed}).values()
    np.testing.assert_allclose(y, model.transform(holed), atol=1e-5)
