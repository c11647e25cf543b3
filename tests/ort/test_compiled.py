"""Models from `ModelCompiler` and `ep.context_enable`."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import anygpu.ort
from anygpu.compiler.compilation import Compilation
from anygpu.ort.tally import TALLY
from tests.ort.sessions import OURS, model, session

X = np.linspace(-1, 1, 600, dtype=np.float32).reshape(2, 300)
WEIGHTS = np.cos(np.arange(900, dtype=np.float32)).reshape(300, 3)
VERSION_1 = Path(__file__).with_name("compiled-1.onnx")


@pytest.fixture
def source(tmp_path):
    proto = onnx.load_from_string(
        model("""layer (float[n, 300] x) => (float[n, 3] y) <float zero = {0}> {
            p = MatMul(x, w)  s = ReduceSum<keepdims = 0>(x)  c = Greater(s, zero)
            y = If(c) <then_branch = a () => (float[n, 3] t) { t = Add(p, p) },
                       else_branch = b () => (float[n, 3] e) { e = Neg(p) }> }""")
    )
    proto.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    onnx.save(proto, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def check(opened, on_gpu=True):
    before = TALLY.dispatches
    for x, factor in ((X + 1, 2), (X - 1, -1)):
        np.testing.assert_allclose(opened.run(None, {"x": x})[0], x @ WEIGHTS * factor, atol=1e-4)
    assert (TALLY.dispatches > before) == on_gpu


def compiled(source, target, **options):
    anygpu.ort.register()
    settings = onnxruntime.SessionOptions()
    ours = [x for x in onnxruntime.get_ep_devices() if x.ep_name == OURS]
    settings.add_provider_for_devices(ours[:1], {"device": "vulkan"})
    onnxruntime.ModelCompiler(settings, source, **options).compile_to_file(target)
    assert "EPContext" in [node.op_type for node in onnx.load(target).graph.node]
    return target


@pytest.mark.parametrize("external", [None, "weights.bin"])
def test_a_compiled_model_needs_nothing_else(source, external):
    target = compiled(source, source.with_name("a.onnx"), external_initializers_file_path=external)
    source.unlink()
    check(session(target))


@pytest.mark.filterwarnings("ignore:.*belongs with a subgraph")  # before ONNX Runtime 1.27
def test_the_session_option(source):
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("ep.context_enable", "1")
    check(session(source, settings=settings))
    check(session(source.with_name("model_ctx.onnx")))


def test_format_1_opens_with_a_gpu_and_without():
    check(session(VERSION_1))
    check(session(VERSION_1.read_bytes(), device="cpu"), on_gpu=False)


def test_a_second_start_compiles_nothing(source, monkeypatch):
    check(session(source))
    monkeypatch.setattr(Compilation, "lowering", lambda *_: pytest.fail("it compiles"))
    check(session(source))


@pytest.mark.parametrize(("contents", "cause"), [(b"\xff", "is damaged"), (b"\x28\x02", "later")])
def test_a_node_that_cannot_be_read(contents, cause):
    proto = onnx.load(VERSION_1)
    next(x for x in proto.graph.node[0].attribute if x.name == "ep_cache_context").s = contents
    with pytest.raises(Exception, match=cause):
        session(proto.SerializeToString())
