"""The operators of the domain com.microsoft, against ONNX Runtime, which defines them."""

import numpy as np
import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as binding

import anygpu.onnx.operators
from anygpu.onnx.registry import OPERATORS
from tests.models.matching import on_cpu
from tests.onnx.cases import Case, Fixed, build, each, normal, open_session, run
from tests.onnx.microsoft import ROWS, attention, fused, grouped_attention, quantised
from tests.onnx.microsoft.grouped_attention import grouped
from tests.onnx.microsoft.row import VERSION, Row

DOMAIN = "com.microsoft"
OURS = sorted(name for domain, name in OPERATORS if domain == DOMAIN)
SCHEMAS = {x.name: x for x in binding.get_all_operator_schema() if x.domain == DOMAIN}

# The attributes that change the result of no row.
WITHOUT_EFFECT = {
    ("EmbedLayerNormalization", "mask_index_type"): "it only serves the inference of shapes",
    ("FusedConv", "kernel_shape"): "it repeats the shape of the weights",
    ("NhwcConv", "kernel_shape"): "it repeats the shape of the weights",
    ("QLinearConv", "kernel_shape"): "it repeats the shape of the weights",
    ("MatMulBnb4", "training_mode"): "it only keeps ONNX Runtime's optimisers away",
    ("MatMulNBits", "accuracy_level"): "it is the least accuracy, and ours is always the highest",
    ("MatMulNBitsMlp", "accuracy_level"): "as for MatMulNBits",
    ("MatMulNBitsQkv", "accuracy_level"): "as for MatMulNBits",
    ("QMoE", "accuracy_level"): "as for MatMulNBits",
    ("GatedDeltaNet", "chunk_size"): "it is a hint",
    ("LinearAttention", "chunk_size"): "it is a hint",
    ("MRotaryEmbedding", "is_packed_batching"): "it only lets a row be longer than the tables",
    ("RotaryEmbedding", "scale"): "the schema gives it no meaning, and ONNX Runtime none either",
}
# Those that have another value than this one are refused.
REFUSED = {
    ("MatMulNBits", "weight_prepacked"): (0, "the layouts belong to CUDA's kernels"),
    ("QMoE", "weights_prepacked"): (0, "the layouts belong to CUDA's kernels"),
    ("CausalConvWithState", "ndim"): (1, "no model convolves causally in more"),
    ("CausalConvWithState", "state_window"): (0, "it serves speculative decoding"),
    ("LinearAttention", "state_window"): (0, "it serves speculative decoding"),
    ("GatedDeltaNet", "state_update_capacity"): (0, "it serves speculative decoding"),
    ("QAttention", "do_rotary"): (0, "the CPU provider ignores it, against the schema"),
    ("QAttention", "past_present_share_buffer"): (0, "no input has the length of the past"),
    ("SkipGroupNorm", "channels_last"): (1, "the skip's shapes are specified only for that"),
}
# Attributes, inputs and outputs that no row has, since a node that has one is refused.
UNIMPLEMENTED = {
    "CausalConvWithState": "state_update state_update_capacity state_channels_last state_length "
    "input_channel_offset input_channels",
    "GatedDeltaNet": "cu_seqlens capture_count state_update_active state_update",
    "QMoE": "fc1_global_scale fc2_global_scale fc1_act_scale fc2_act_scale fc1_act_block_scale "
    "fc2_act_block_scale",
}
# Optional inputs that are never omitted, and attributes that have only one value.
ALWAYS = {"GatedDeltaNet": "key value initial_state", "QMoE": "fc1_scales fc2_scales quant_type"}


def rows_of(name):
    return [row for row in ROWS if row.op == name]


def skip_if_too_new(*rows):
    if any(row.since > VERSION for row in rows):
        pytest.skip("this ONNX Runtime is too old to be the reference")


@each(*ROWS)
def test_row(case, device):
    skip_if_too_new(case)
    case.check(device)


def has_effect(row, attribute):
    """Whether the reference gives another result without it, or none."""
    results, other = row.expected(*row.build()), row.without(attribute)
    try:
        others = other.expected(*other.build())
    except Exception:  # ONNX Runtime's errors have no other base
        return True
    return not all(
        x.shape == y.shape and np.allclose(x.astype(float), y, rtol=1e-3, atol=2 * row.atol)
        for x, y in zip(results, others, strict=True)
    )


def gaps(schema, rows):
    """What the rows leave out. An optional input must be both given and omitted."""
    absent, always = (x.get(schema.name, "").split() for x in (UNIMPLEMENTED, ALWAYS))
    for name in schema.attributes.keys() - {*absent, *always}:
        having = [row for row in rows if name in row.attributes]
        is_excused = (schema.name, name) in WITHOUT_EFFECT | REFUSED
        if not having:
            yield f"no row has the attribute {name}"
        elif any(has_effect(row, name) for row in having) == is_excused:
            yield f"the attribute {name} has {'an' if is_excused else 'no'} effect"
    for i, x in enumerate(schema.inputs):
        given = {i < len(row.inputs) and row.inputs[i] is not None for row in rows}
        if True not in given and x.name not in absent:
            yield f"no row has the input {x.name}"
        if x.option.name == "Optional" and False not in given and x.name not in always:
            yield f"no row omits the input {x.name}"
    for i, x in enumerate(schema.outputs):
        is_given = any(i < len(row.outputs) and row.outputs[i] for row in rows)
        if not is_given and x.name not in absent:
            yield f"no row has the output {x.name}"


@pytest.mark.parametrize("name", OURS)
def test_the_rows_cover_the_schema(name):
    skip_if_too_new(*rows_of(name))
    assert list(gaps(SCHEMAS[name], rows_of(name))) == []


def test_the_walk_finds_what_is_left_out():
    idle = Row("FusedGemm", fused.A, fused.B, activation="Relu", alpha=1.0)
    found = set(gaps(SCHEMAS["FusedGemm"], [idle]))
    assert {"the attribute alpha has no effect", "no row has the attribute beta"} < found
    assert "no row has the input C" in found


@pytest.mark.parametrize("name", OURS)
def test_defaults_are_the_schemas(name):
    (entry,) = OPERATORS[DOMAIN, name]
    for key, attribute in SCHEMAS[name].attributes.items():
        stated = onnx.AttributeProto.FromString(attribute._default_value)
        if key in UNIMPLEMENTED.get(name, "").split():
            assert key not in entry.signature.parameters
        elif stated.type:
            right = onnx.helper.get_attribute_value(stated)
            right = right.decode() if isinstance(right, bytes) else pytest.approx(right, 1e-6, 0)
            assert entry.signature.parameters[key].default == right, key


@pytest.mark.parametrize(("name", "attribute"), REFUSED)
def test_what_is_not_implemented_is_refused(name, attribute, device):
    row = rows_of(name)[0].without(attribute)
    row.attributes[attribute] = 1 - REFUSED[name, attribute][0]
    with pytest.raises(anygpu.UnsupportedError, match=attribute.replace("_", ".")):
        row.run(device)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (grouped(1, 4, [5], q_norm=normal(16)), "only one of q_norm_weight and k_norm_weight"),
        (grouped(1, 4, [5], causal=0, local_window_size=2), "need causal attention"),
        (grouped(1, 4, [5], kv_cache_bit_width=8), "not quantised"),
        (grouped(1, 4, [5], k_quant_type="PER_TENSOR"), "needs k_scale"),
        (grouped(1, 4, [5], sliding_window_cache=1), "needs a past and a local_window_size"),
        (grouped(1, 2, [5], **grouped_attention.SLIDING), "window exceeds its cache"),
        (grouped(3, 4, [7], keys=2), "a key for each query"),
        (grouped(3, 4, [7], keys=0), "the past must hold them all"),
        (grouped(3, 9, [7], valid=attention.ints(4)), "length is out of range"),
        (attention.multi_head(*[fused.X] * 3, *[None] * 3, attention.PAST[0]), "only one of past"),
        (attention.multi_head(*[fused.X] * 3, None, attention.ints(1, 2, 3)), "mask of"),
        (quantised.n_bits(4, None, np.full(48, 3, "int32")), "out of range"),
    ],
)
def test_a_node_that_its_schema_forbids(row, message, device):
    with pytest.raises((anygpu.ModelError, anygpu.InputError), match=message):
        row.run(device)


def halved(x):
    if isinstance(x, Fixed):
        return Fixed(halved(x.array))
    return x.astype("float16") if isinstance(x, np.ndarray) and x.dtype == "float32" else x


@each(
    grouped(3, 4, [7], outputs=4, qk_output=2, sink=normal(4)),
    grouped(4, 3, [9], **grouped_attention.SLIDING),
    attention.multi_head(fused.X[:, :3], fused.OTHER, fused.THIRD, outputs=4, unidirectional=1),
    quantised.gather(quantised.nibbles(quantised.INT4, 7, 41), attention.ints(3, -1), (7, 3)),
    quantised.bnb4(25, quant_type=1),
)
def test_float16(case, device):
    inputs = map(halved, case.inputs)
    narrow = Case(f"{DOMAIN}.{case.op}", *inputs, outputs=case.outputs, **case.attributes)
    for x, right in zip(narrow.run(device), case.run(device), strict=True):
        assert x.dtype == "float16"
        np.testing.assert_allclose(x, np.maximum(right, np.finfo("float16").min), atol=1e-2)


def test_the_spare_rows_of_a_buffer_may_hold_anything(device):
    row = grouped(1, 9, [7, 4], specified=grouped_attention.leading([1, 1], [7, 4]))
    for past in row.inputs[3:5]:
        past[0, :, 6:] = past[1, :, 3:] = np.nan
    row.check(device)


def test_a_sliding_cache_gives_what_a_whole_one_gives(device):
    """The steps fill it, pass its end, and are longer than it."""
    settings = {"do_rotary": 1, "local_window_size": 3}
    whole = on_cpu(grouped(1, 0, [1], **settings).build()[0].SerializeToString())
    session = open_session(
        grouped(1, 4, [1], sliding_window_cache=1, **settings).build()[0], device
    )
    state, total = anygpu.State({"y1": "x3", "y2": "x4"}), 0
    past = dict.fromkeys(["x3", "x4"], normal(1, 2, 0, 16))
    first = dict.fromkeys(past, np.full((1, 2, 4, 16), np.nan, "float32"))
    for count in (2, 1, 1, 1, 1, 6, 1):
        total += count
        feeds = grouped(count, None, [total]).build()[1]
        right = whole(feeds | past)
        y = session.run(feeds | first, state)["y0"]
        np.testing.assert_allclose(y, right["y0"], rtol=1e-4, atol=2e-5)
        past, first = {"x3": right["y1"], "x4": right["y2"]}, {}


@pytest.mark.parametrize("symmetric", [False, True])
def test_an_embedding_from_onnx_runtimes_quantiser(symmetric, device):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    node = onnx.helper.make_node("Gather", ["table", "tokens"], ["y"], "embedding")
    model, feeds = build([node], {"table": Fixed(normal(9, 64)), "tokens": fused.TOKENS}, ["y"])
    options = {"block_size": 32, "is_symmetric": symmetric, "op_types_to_quantize": ("Gather",)}
    (quantiser := MatMulNBitsQuantizer(model, **options)).process()
    model = quantiser.model.model
    assert [x.op_type for x in model.graph.node] == ["GatherBlockQuantized"]
    (y,) = run(model, feeds, device)
    np.testing.assert_allclose(y, on_cpu(model.SerializeToString())(feeds)["y"], rtol=1e-6)
