"""ONNX Runtime's generation operators, which run on the CPU and hold a model as subgraphs."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from anygpu.onnx.registry import OPERATORS
from anygpu.ort.provider import memory
from tests.ort.sessions import CPU, model, profiled, session

pytestmark = pytest.mark.filterwarnings("ignore:.*(Search|Sampling):anygpu.FallbackWarning")

WORDS, WIDTH, FRAMES = 24, 8, 5
SHARED = {"words": (WORDS, WIDTH), "head": (WIDTH, WORDS)}
LOGITS = f"float[b, s, {WORDS}] logits"
AXES = "int64[1] first = {0}, int64[1] second = {1}, int64[1] third = {2}"


def cache(name, length="t"):
    return f"float[b, 1, {length}, {WIDTH}] {name}"


GPT = f"""decoder (
    int32[b, s] input_ids, int32[b, s] position_ids, int32[b, t] attention_mask,
    float[2, b, 1, p, {WIDTH}] past_0
) => ({LOGITS}, float[2, b, 1, t, {WIDTH}] present_0) <{AXES}, int64[2] heads = {{0, 2}},
    int64[2] others = {{0, 3}}> {{
    word = Gather(words, input_ids)
    rows = Unsqueeze(word, heads)
    both = Concat <axis = 0> (rows, rows)
    present_0 = Concat <axis = 3> (past_0, both)
    seen = ReduceSum <keepdims = 0> (present_0, others)
    mixed = Add(word, seen)
    state = Sin(mixed)
    logits = MatMul(state, head) }}"""
SCORES = """
    seen = ReduceSum <keepdims = 0> (present_key_self_0, third)
    heard = ReduceSum <keepdims = 0> ({}_key_cross_0, third)
    mixed = Sum(word, seen, heard)
    state = Sin(mixed)
    logits = MatMul(state, head)"""
WHISPER_ENCODER = f"""encoder (
    float[b, {WIDTH}, {FRAMES}] encoder_input_ids, int32[b, s] decoder_input_ids
) => (
    {LOGITS}, float[b, {FRAMES}, {WIDTH}] encoder_hidden_states,
    {cache("present_key_self_0", "s")}, {cache("present_value_self_0", "s")},
    {cache("present_key_cross_0", FRAMES)}, {cache("present_value_cross_0", FRAMES)}
) <{AXES}> {{
    encoder_hidden_states = Transpose <perm = [0, 2, 1]> (encoder_input_ids)
    present_key_cross_0 = Unsqueeze(encoder_hidden_states, second)
    present_value_cross_0 = Neg(present_key_cross_0)
    word = Gather(words, decoder_input_ids)
    present_key_self_0 = Unsqueeze(word, second)
    present_value_self_0 = Neg(present_key_self_0)
    {SCORES.format("present")} }}"""
WHISPER_DECODER = f"""decoder (
    int32[b, 1] input_ids, {cache("past_key_self_0", "p")}, {cache("past_value_self_0", "p")},
    {cache("past_key_cross_0", FRAMES)}, {cache("past_value_cross_0", FRAMES)}
) => ({LOGITS}, {cache("present_key_self_0")}, {cache("present_value_self_0")}) <{AXES}> {{
    word = Gather(words, input_ids)
    row = Unsqueeze(word, second)
    present_key_self_0 = Concat <axis = 2> (past_value_self_0, row)
    present_value_self_0 = Neg(present_key_self_0)
    {SCORES.format("past")} }}"""


def searching(op):
    """A model of that operator, whose subgraphs share its weights, and inputs for it."""
    random = np.random.default_rng(0)
    feed = {
        "prompt": np.int32([[3, 4, 5], [9, 2, 7]]),
        "most": np.int32([9]),
        "least": np.int32([9]),
    }
    texts, attributes = [GPT], {"eos_token_id": 1, "pad_token_id": 0}
    if op.endswith("BeamSearch"):
        feed |= {"beams": np.int32([3]), "returned": np.int32([2]), "penalty": np.float32([1])}
    if op == "Sampling":
        attributes["top_p"] = 0.9  # the default cuts at a sum of exactly 1, which rounding decides
    if op == "WhisperBeamSearch":
        feed["prompt"] = random.normal(size=(2, WIDTH, FRAMES)).astype(np.float32)
        texts = [WHISPER_ENCODER, WHISPER_DECODER]
        attributes |= {"model_type": 2, "decoder_start_token_id": 2}
    for graph in map(onnx.parser.parse_graph, texts):
        graph.value_info.extend(
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
            for name, shape in SHARED.items()
        )
        attributes[graph.name] = graph
    node = helper.make_node(op, list(feed), ["tokens"], domain="com.microsoft", **attributes)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    weights = [
        numpy_helper.from_array(random.normal(size=shape).astype(np.float32), name)
        for name, shape in SHARED.items()
    ]
    tokens = helper.make_tensor_value_info("tokens", onnx.TensorProto.INT32, None)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "search", inputs, [tokens], weights)
    return helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString(), feed


def on_cpu(source, feed):
    [tokens] = onnxruntime.InferenceSession(source, providers=[CPU]).run(None, feed)
    assert len(np.unique(tokens[..., 3:])) > 3
    return tokens


@pytest.mark.parametrize("op", ["WhisperBeamSearch", "BeamSearch", "GreedySearch", "Sampling"])
def test_the_subgraphs_run_on_the_device(tmp_path, op):
    source, feed = searching(op)
    ours = session(source, tmp_path)
    for _ in range(2):
        np.testing.assert_array_equal(ours.run(None, feed)[0], on_cpu(source, feed))
    groups, others = profiled(ours)
    assert others == {op: 2} and groups >= 2 * 6
    assert not memory._host_blocks and not memory.thread.needs_host_blocks


@pytest.mark.parametrize("lacking", ["Neg", "Sin", "MatMul"], ids=["cache", "middle", "logits"])
@pytest.mark.parametrize("mode", ["ORT_SEQUENTIAL", "ORT_PARALLEL"])
def test_subgraphs_that_are_shared_with_the_cpu(tmp_path, monkeypatch, lacking, mode):
    monkeypatch.delitem(OPERATORS, ("", lacking))
    (source, feed), settings = searching("WhisperBeamSearch"), onnxruntime.SessionOptions()
    settings.execution_mode = getattr(onnxruntime.ExecutionMode, mode)
    settings.inter_op_num_threads = 2
    ours = session(source, tmp_path, settings)
    for _ in range(2):
        np.testing.assert_array_equal(ours.run(None, feed)[0], on_cpu(source, feed))
    groups, others = profiled(ours)
    assert groups and others.keys() == {"WhisperBeamSearch", lacking}


def test_a_result_that_is_bound_to_the_device_serves_other_sessions():
    source, feed = searching("GreedySearch")
    ours, expected = session(source), on_cpu(source, feed)
    binding = ours.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("tokens", "dml")
    ours.run_with_iobinding(binding)
    [tokens] = binding.get_outputs()

    negate = session(model("g (int32[2, 9] x) => (int32[2, 9] y) { y = Neg(x) }"))
    for _ in range(2):
        np.testing.assert_array_equal(negate.run(None, {"x": tokens})[0], -expected)
        np.testing.assert_array_equal(negate.run(None, {"x": expected})[0], -expected)
    binding, x = negate.io_binding(), expected + 1
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_output("y", tokens)
    negate.run_with_iobinding(binding)
    np.testing.assert_array_equal(tokens.numpy(), -x)
    tokens.update_inplace(x)
    np.testing.assert_array_equal(tokens.numpy(), x)
