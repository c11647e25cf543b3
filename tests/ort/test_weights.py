"""The provider computes with the weights that the CPU would, whatever their type and source."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnxruntime import OrtValue

import anygpu.ort
from anygpu.onnx.registry import OPERATORS
from anygpu.ort.capi import values
from tests.ort.sessions import OURS, RELEASE, model, profiled, session

X = np.arange(1024, dtype=np.float32).reshape(32, 32)
IN_THE_FILE, GIVEN = X % 7, X % 5 + 10
SCALE = "g (float[32, 32] x) => (float[32, 32] y) { y = Mul(x, w) }"
BRANCHES = """y = If(c) <
    then_branch = t () => (float[32, 32] a) { p = Mul(x, w) a = Add(p, v) },
    else_branch = e () => (float[32, 32] b) { d = Det(x) b = Add(d, w) }>"""
BRANCHING = f"g (bool c, float[32, 32] x) => (float[32, 32] y) {{ {BRANCHES} }}"
NESTED = f"""g (bool c, float[32, 32] x) => (float[32, 32] z) {{ z = If(c) <
    then_branch = o () => (float[32, 32] y) {{ {BRANCHES} }},
    else_branch = n () => (float[32, 32] m) {{ m = Neg(x) }}> }}"""


def with_weights(graph, opset=18, **weights):
    proto = onnx.load_from_string(model(graph, opset))
    proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return proto


def at_level(level):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    return settings


def sharing(value):
    settings = onnxruntime.SessionOptions()
    settings.add_initializer("w", value)
    return settings


@pytest.fixture
def without_det(monkeypatch):
    monkeypatch.delitem(OPERATORS, ("", "Det"), raising=False)


def decoded(nodes, name, codes, profile=None):
    weight = np.array(codes, np.float32).astype(getattr(ml_dtypes, name))
    proto = with_weights(f"g (float s) => (float[{len(codes)}] y) {{ {nodes} }}", 25, w=weight)
    ours = session(proto.SerializeToString(), profile, at_level("ORT_DISABLE_ALL"))
    return ours, (ours.run(None, {"s": np.array(2, np.float32)})[0] / 2).tolist()


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("int2", [0, 1, -2, -1, 1]),
        ("uint2", [0, 1, 2, 3, 1]),
        ("int4", [0, 7, -8, -1, 1]),
        ("uint4", [0, 7, 8, 15, 1]),
    ],
)
def test_packed_integers(tmp_path, name, codes):
    ours, result = decoded("y = DequantizeLinear(w, s)", name, codes * 5, tmp_path)
    assert result == codes * 5 and profiled(ours) == (1, {})


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2fnuz", "float8_e8m0fnu"])
def test_narrow_floats(name):
    if name == "float8_e8m0fnu" and RELEASE < (1, 27):
        pytest.skip("this ONNX Runtime lacks the type")
    with pytest.warns(anygpu.FallbackWarning, match=name):
        _, result = decoded("f = Cast <to = 1> (w) y = Mul(f, s)", name, [1, 0.5, 128])
    assert result == [1, 0.5, 128]


@pytest.mark.parametrize(("element", "size"), [(22, 5), (24, 3), (25, 3), (26, 9)])
def test_a_packed_tensor_is_copied_within_its_bytes(element, size):
    assert values.TensorRef(0, element, 3, 3).nbytes == size


def test_a_type_that_we_do_not_know_is_left_to_onnx_runtime(tmp_path, monkeypatch):
    monkeypatch.delitem(values.ONNX_TYPES, 25)
    ours, result = decoded("y = DequantizeLinear(w, s)", "int2", [1, -2], tmp_path)
    assert result == [1, -2] and profiled(ours) == (0, {"DequantizeLinear": 1})


def test_add_initializer_replaces_a_weight(tmp_path):
    held = OrtValue.ortvalue_from_numpy(GIVEN)
    source = with_weights(SCALE, w=IN_THE_FILE).SerializeToString()
    ours = session(source, tmp_path, sharing(held))
    for x in (X, X + 1, X + 2):
        np.testing.assert_array_equal(ours.run(None, {"x": x})[0], x * GIVEN)
    assert profiled(ours) == (3, {}) and len(list(tmp_path.iterdir())) == 1
    np.testing.assert_array_equal(session(source).run(None, {"x": X})[0], X * IN_THE_FILE)


def test_add_initializer_with_a_device_in_the_options_and_the_ort_format(tmp_path):
    saving = at_level("ORT_ENABLE_BASIC")
    saving.optimized_model_filepath = path = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(with_weights(SCALE, w=IN_THE_FILE).SerializeToString(), saving)
    anygpu.ort.register()
    held = OrtValue.ortvalue_from_numpy(GIVEN)
    settings = sharing(held)
    settings.add_session_config_entry("session.load_model_format", "ORT")
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    found = [device for device in onnxruntime.get_ep_devices() if device.ep_name == OURS]
    settings.add_provider_for_devices(found[:1], {"device": "vulkan"})
    ours = onnxruntime.InferenceSession(path, settings, enable_fallback=False)
    np.testing.assert_array_equal(ours.run(None, {"x": X})[0], X * GIVEN)


@pytest.mark.filterwarnings("ignore:.*Det")
@pytest.mark.parametrize("kept", [False, True], ids=["taken", "kept"])
@pytest.mark.parametrize("scope", ["outer", "own"])
def test_add_initializer_reaches_a_branch(tmp_path, request, kept, scope):
    proto = with_weights(BRANCHING, w=IN_THE_FILE, v=X)
    if scope == "own":
        weight = proto.graph.initializer.pop(0)
        for branch in proto.graph.node[0].attribute:
            branch.g.initializer.append(weight)
    if kept:
        request.getfixturevalue("without_det")
    held = OrtValue.ortvalue_from_numpy(GIVEN)
    ours = session(proto.SerializeToString(), tmp_path, sharing(held))
    np.testing.assert_array_equal(ours.run(None, {"c": np.array(True), "x": X})[0], X * GIVEN + X)
    groups, on_cpu = profiled(ours)
    assert groups == 1 and on_cpu.keys() <= {"If"}


def test_add_initializer_replaces_an_inputs_default():
    graph = SCALE.replace("x)", "x, float[32, 32] w)", 1)
    held = OrtValue.ortvalue_from_numpy(GIVEN)
    ours = session(with_weights(graph, w=IN_THE_FILE).SerializeToString(), None, sharing(held))
    with pytest.warns(anygpu.FallbackWarning, match="Mul: add_initializer replaces the default"):
        np.testing.assert_array_equal(ours.run(None, {"x": X})[0], X * GIVEN)
    np.testing.assert_array_equal(ours.run(None, {"x": X, "w": IN_THE_FILE})[0], X * IN_THE_FILE)


def saved_apart(proto, folder):
    onnx.save(proto, path := folder / "modèle.onnx", save_as_external_data=True, location="é.bin")
    return path


@pytest.mark.parametrize("how", ["values", "files"])
def test_external_initializers_replace_the_files(tmp_path, how):
    path = saved_apart(with_weights(SCALE, w=IN_THE_FILE), tmp_path)
    settings, held = onnxruntime.SessionOptions(), OrtValue.ortvalue_from_numpy(GIVEN)
    if how == "values":
        settings.add_external_initializers(["w"], [held])
    else:
        settings.add_external_initializers_from_files_in_memory(["é.bin"], [GIVEN], [GIVEN.nbytes])
    ours = session(path, tmp_path, settings)
    np.testing.assert_array_equal(ours.run(None, {"x": X})[0], X * GIVEN)
    assert profiled(ours) == (1, {})


def test_both_ways_of_giving_weights_at_once(tmp_path):
    graph = SCALE.replace("y = Mul(x, w)", "p = Mul(x, w) y = Add(p, v)")
    path = saved_apart(with_weights(graph, w=IN_THE_FILE, v=IN_THE_FILE), tmp_path)
    settings = sharing(held := OrtValue.ortvalue_from_numpy(GIVEN))
    settings.add_external_initializers(["v"], [held])
    with pytest.warns(anygpu.FallbackWarning, match="Mul: a weight from add_initializer"):
        [y] = session(path, None, settings).run(None, {"x": X})
    np.testing.assert_array_equal(y, X * GIVEN + GIVEN)


@pytest.mark.parametrize("graph", [BRANCHING, NESTED], ids=["one", "nested"])
@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
def test_a_kept_branch_reads_outer_external_data(tmp_path, without_det, graph, level):
    path = saved_apart(with_weights(graph, w=IN_THE_FILE, v=GIVEN), tmp_path)
    ours = session(path, tmp_path, at_level(level))
    with pytest.warns(anygpu.FallbackWarning, match="Det"):
        [y] = ours.run(None, {"c": np.array(True), "x": X})
    np.testing.assert_array_equal(y, X * IN_THE_FILE + GIVEN)
    groups, on_cpu = profiled(ours)
    assert groups == 1 and on_cpu.keys() == {"If"}


def test_outer_external_data_that_is_cut_short_is_named(tmp_path, without_det):
    path = saved_apart(with_weights(BRANCHING, w=IN_THE_FILE, v=GIVEN), tmp_path)
    (tmp_path / "é.bin").write_bytes(IN_THE_FILE.tobytes())
    with pytest.raises(Exception, match=r"é\.bin is too short for the weight 'v'"):
        session(path, None, at_level("ORT_DISABLE_ALL"))
