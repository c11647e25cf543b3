"""The user's own kernels, as nodes of a graph."""

import inspect
import re

import numpy as np
import pytest

import anygpu
from anygpu import ops
from tests.checking import assert_close, build, check, kernels, random

SCALE = """
[[vk::binding(7)]] StructuredBuffer<float> x : register(t0); // RWStructuredBuffer<float> no;
RWStructuredBuffer<float> y : register(u0);
uniform float factor;

float scaled(StructuredBuffer<float> buffer, uint i) { return buffer[i] * factor; }

[numthreads(64, 1, 1)]
void main(uint3 id : SV_DispatchThreadID)
{
    uint count, stride;
    y.GetDimensions(count, stride);
    if (id.x < count) y[id.x] = scaled(x, id.x);
}
"""


def scale(x, factor=3.0, source=SCALE, numpy=lambda x, factor: x * factor):
    (y,) = anygpu.Kernel(source, numpy=numpy, name="scale")(
        x,
        outputs=[(x.shape, x.dtype)],
        groups=[(x.size + 63) // 64],
        parameters={"factor": factor},
    )
    return y


def run(device, function, *arrays):
    graph, outputs = build(function, arrays)
    return device.compile(graph, outputs).run(dict(zip(graph.inputs, arrays, strict=True)))["y0"]


def test_dense_tensors_are_not_copied(any_device):
    def function(x):
        return scale(ops.reshape(scale(x), (-1,)), x.shape[0])

    assert kernels(check(any_device, function, random(9, 11), symbolic=[0])) == ["custom"] * 2


def test_neighbours_of_every_kind(any_device):
    def function(x):
        constant = scale(x.graph.constant(random(6, 5)))
        return ops.softmax(scale(ops.transpose(x, (1, 0)) + 1) * constant), scale(x[:, 1:3])

    check(any_device, function, random(5, 6))


def test_a_node_is_never_folded_on_the_host(device):
    result = run(device, lambda x: x + scale(x.graph.constant(random(4)), numpy=None), random(4))
    assert_close(result, random(4) * 4)


def test_its_types_are_kept_in_fp16_precision(device):
    weights = random(16, 16)

    def function(x):
        return scale(x @ x.graph.constant(weights)) @ x.graph.constant(weights)

    check(device, function, random(16, 16, seed=1), precision="fp16", tolerance=2e-2)


def test_changing_sizes_strides_and_aliases(any_device):
    graph = anygpu.Graph()
    x = graph.input("x", ("n", 2))
    program = any_device.compile(graph, {"y": scale(x)}, aliases={"y": "x"})
    memory, right = any_device.tensor(random(100, 4)), random(100, 4)
    for rows in (0, 1, 100, 33, 0):
        program(x=memory.view((rows, 2), (4, 1), 1))
        right[:rows, 1:3] *= 3
    assert_close(memory.numpy(), right)


HISTOGRAM = """
StructuredBuffer<uint> bytes;
RWStructuredBuffer<uint> counts;
RWStructuredBuffer<float2> pairs;
cbuffer Settings : register(b0) { int length; bool negate; };

[shader("compute")]
[numthreads(8, 2, 2)]
void histogram(uint3 group: SV_GroupID, uint local: SV_GroupIndex)
{
    int i = (group.z * 2 + group.y) * 32 + local;
    if (i >= length) return;
    uint value = (bytes[i / 4] >> (i % 4 * 8)) & 0xFF;
    InterlockedAdd(counts[(bytes[i / 4] >> (i % 4 * 8)) & 0xFF], 1);
    pairs[i / 2][i % 2] = negate ? -float(value) : float(value);
}
"""


def histogram(x):
    def definition(x, negate):
        return np.bincount(x, minlength=10), x * (-1.0 if negate else 1.0)

    return anygpu.Kernel(HISTOGRAM, numpy=definition)(
        x,
        outputs=[((10,), "uint32"), (x.shape, "float32")],
        groups=(1, 2, (x.size + 63) // 64),
        parameters={"length": x.size, "negate": True},
        zeroed=True,
    )


USES = {
    "both": lambda counts, pairs: (counts, pairs),
    "only the second": lambda counts, pairs: ops.softmax(pairs * 2),
    "together": lambda counts, pairs: ops.cast(counts[:1], "float32") + pairs,
}


@pytest.mark.parametrize("use", USES)
def test_several_outputs_atomics_vectors_and_packed_inputs(any_device, use):
    x = random(150, dtype="uint8")
    dispatches = check(any_device, lambda x: USES[use](*histogram(x)), x, symbolic=[0])
    assert kernels(dispatches).count("custom") == 3  # it runs once, after two fills


TOTALS = """
StructuredBuffer<half> x;
RWStructuredBuffer<half> totals;
groupshared float parts[64];

[numthreads(THREADS)]
void totals_of_rows(uint row: SV_GroupID, uint local: SV_GroupIndex)
{
    float part = WaveActiveSum(float(x[row * 64 + local]));
    parts[local] = WaveIsFirstLane() ? part : 0;
    GroupMemoryBarrierWithGroupSync();
    float total = 0;
    for (int i = 0; i < 64; i++) total += parts[i];
    if (local == 0) totals[row] = half(total);
}
"""


@pytest.mark.parametrize("threads", ["64, 1, 1", "2, 32, 1"])
def test_subgroups_shared_memory_and_float16(any_device, threads):
    kernel = anygpu.Kernel(TOTALS.replace("THREADS", threads), numpy=lambda x: x.sum(1))

    def totals(x):
        return kernel(x, outputs=[(x.shape[:1], x.dtype)], groups=x.shape[:1])

    support = any_device.query(totals, ((5, 64), "float16"))
    if "float16" in any_device.info.features:
        assert kernels(support.dispatches) == ["custom"]
        check(any_device, totals, random(5, 64, dtype="float16"))
    else:
        assert "'totals_of_rows' needs float16" in support.reason


@pytest.mark.parametrize(
    ("old", "new", "buffer"), [("y[id.x]", "y[id.x + 1]", "y"), ("[i]", "[i - 1]", "x")]
)
def test_a_bad_index_fails_the_run_and_touches_no_other_tensor(any_device, old, new, buffer):
    graph, outputs = build(lambda x: scale(x, source=SCALE.replace(old, new)), [random(4)])
    memory = any_device.tensor(np.zeros(12, np.float32))
    with pytest.raises(anygpu.InputError, match=f"'scale'.*out of range for '{buffer}'"):
        any_device.compile(graph, outputs).run(
            {"x0": random(4)}, {"y0": memory.view((4,), None, 4)}
        )
    assert not memory.numpy()[:4].any() and not memory.numpy()[8:].any()


def test_a_compile_error_points_at_the_python_file(device):
    line = inspect.currentframe().f_lineno + 7
    source = """
        StructuredBuffer<float> x; RWStructuredBuffer<float> y;
        cbuffer Settings {
            float factor; /* over
            two lines */ }
        [numthreads(1, 1, 1)]
        void main() { y[0] = misspelt; }
    """
    with pytest.raises(anygpu.CompileError, match=rf"test_custom_kernels.py:{line}\b"):
        run(device, lambda x: scale(x, source=source), random(4))


def test_a_compile_error_points_at_the_shader_file(device, tmp_path):
    (path := tmp_path / "mine.hlsl").write_text(SCALE.replace("* factor", "* misspelt"))
    with pytest.raises(anygpu.CompileError, match=r"mine.hlsl:6\b"):
        run(device, lambda x: scale(x, source=path), random(4))


REFUSED = {
    "must be numbers": ("<float> x :", "<float3> x :"),
    "a parameter is one": ("uniform float factor", "uniform float2 factor"),
    "only global StructuredBuffers": ("uniform", "ByteAddressBuffer raw; uniform"),
    "cannot include": ("uniform", '#include "other.h"\nuniform'),
    "but 0 do": ("[numthreads(64, 1, 1)]", ""),
    "a global that nothing sets": ("float scaled(", "float bias; float scaled("),
    "groups of [64, 64, 1] threads": ("(64, 1, 1)", "(64, 64, 1)"),
    "4,194,304 bytes of shared": (
        "float scaled(",
        "groupshared float bias[1 << 20]; float scaled(",
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_source_that_cannot_run_is_refused(device, message):
    source = SCALE.replace(*REFUSED[message])
    if "bias" in source:
        source = source.replace("* factor", "* bias[i]" if "shared" in source else "* bias")
    with pytest.raises((anygpu.CompileError, anygpu.UnsupportedError), match=re.escape(message)):
        run(device, lambda x: scale(x, source=source), random(4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"outputs": []}, r"has the outputs \['y'\], but got 0"),
        ({"outputs": [((4,), "int32")]}, "'y' holds float, but got int32"),
        ({"outputs": [(4, "float32")]}, "shape must be a sequence of sizes"),
        ({"groups": (1, 1, 1, 1)}, "one to three axes"),
        ({"groups": (70000,)}, "an axis has 0 to 65,535"),
        ({"parameters": {}}, r"has the parameters \['factor'\]"),
        ({"parameters": {"factor": "2"}}, "'factor' is float"),
    ],
)
def test_a_wrong_call_is_named(device, change, message):
    arguments = {"outputs": [((4,), "float32")], "groups": (1,), "parameters": {"factor": 2}}
    with pytest.raises(anygpu.Error, match=message):
        run(device, lambda x: anygpu.Kernel(SCALE)(x, **arguments | change), random(4))


def test_the_cpu_needs_a_right_definition():
    cpu = anygpu.Device("cpu")
    assert not cpu.query(lambda x: scale(x, numpy=None), ((4,), "float32"))
    with pytest.raises(anygpu.UnsupportedError, match="no NumPy definition"):
        run(cpu, lambda x: scale(x, numpy=None), random(4))
    with pytest.raises(anygpu.InputError, match=r"gives shapes \[\(\)\]"):
        run(cpu, lambda x: scale(x, numpy=np.sum), random(4))
