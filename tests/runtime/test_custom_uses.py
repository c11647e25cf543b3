"""The user's own kernels, as ONNX operators and as meta-commands."""

import numpy as np
import onnx
import pytest

import anygpu
from anygpu import ops
from tests import tested
from tests.checking import assert_close, build, check, kernels, random
from tests.runtime.test_custom_kernels import SCALE, scale
from tests.runtime.test_programs import spy

MODEL = onnx.parser.parse_model("""
<ir_version: 10, opset_import: ["": 21, "com.example": 1]>
model (float[n, 8] x) => (float[n, 8] y) {
    before = Softmax(x)
    scaled = com.example.Scale<factor = 2.0>(before)
    y = Neg(scaled)
}
""")


def operators(**options):
    return {"com.example::Scale": lambda x, *, factor: scale(x, factor, **options)}


def expected(x):
    return -2 * np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def test_a_custom_operator_stays_on_the_device(gpu_or_cpu, monkeypatch):
    session = anygpu.Session(MODEL, gpu_or_cpu, fallback=False, operators=operators())
    session.run({"x": random(20, 8)})
    compiled = session.report().compilations
    submitted = spy(monkeypatch, gpu_or_cpu, "submit") if gpu_or_cpu.capabilities else [None]
    assert_close(session.run({"x": random(31, 8)})["y"], expected(random(31, 8)))
    report = session.report()
    assert (len(submitted), report.fallbacks, report.compilations) == (1, [], compiled)


def test_other_sessions_do_not_see_it(device):
    anygpu.Session(MODEL, device, operators=operators())
    with pytest.raises(anygpu.UnsupportedError, match="not implemented"):
        anygpu.Session(MODEL, device, fallback=False)


def test_a_kernel_that_the_device_cannot_run_falls_back_to_its_definition():
    source = SCALE.replace("* factor", "* WaveReadLaneFirst(factor)")
    device = anygpu.Device(tested.name(), without=["subgroups"])
    session = anygpu.Session(MODEL, device, operators=operators(source=source))
    with pytest.warns(anygpu.FallbackWarning, match="needs subgroups"):
        assert_close(session.run({"x": random(3, 8)})["y"], expected(random(3, 8)))


PRODUCT = """
StructuredBuffer<float> a;
StructuredBuffer<float> b;
RWStructuredBuffer<float> y;
uniform uint depth, columns;

[numthreads(8, 1, 1)]
void plain(uint2 id: SV_DispatchThreadID)
{
    float sum = 0;
    for (uint k = 0; k < depth; k++) sum += a[id.y * depth + k] * b[k * columns + id.x];
    y[id.y * columns + id.x] = sum;
}
"""


def metacommand(source=PRODUCT, finish=lambda y: y, sample_columns=16):
    def product(a, b):
        (rows, depth), columns = a.shape, b.shape[1]
        (y,) = anygpu.Kernel(source)(
            a,
            b,
            outputs=[((rows, columns), a.dtype)],
            groups=(columns // 8, rows),
            parameters={"depth": depth, "columns": columns},
        )
        return finish(y)

    return anygpu.Metacommand(
        ops.matmul,
        product,
        when=lambda device, a, b: device.threads >= 8 and a.rank == 2 and b.shape[1] % 8 == 0,
        sample=lambda graph: graph.input("a", (5, 7)) @ graph.input("b", (7, sample_columns)),
    )


def test_a_metacommand_runs_where_its_predicate_holds(any_device):
    mine = [metacommand()]
    (dispatch,) = check(any_device, ops.matmul, random(6, 5), random(5, 8), metacommands=mine)
    assert (dispatch.kernel, dispatch.metacommand) == ("product plain", True)
    for columns, listed in ((9, mine), (8, True)):
        dispatches = check(
            any_device, ops.matmul, random(6, 5), random(5, columns), metacommands=listed
        )
        assert kernels(dispatches) == ["scalar_product"]


def test_a_metacommand_takes_views_weights_and_an_epilogue(any_device):
    def function(x):
        y = ops.transpose(x, (1, 0)) @ x.graph.constant(random(5, 8))
        return ops.relu(ops.transpose(y, (1, 0)) + x[:1])

    mine = [metacommand(finish=lambda y: scale(y, 0.5) * 2)]
    dispatches = check(any_device, function, random(5, 6), symbolic=[1], metacommands=mine)
    assert {dispatch.kernel for dispatch in dispatches} == {"product plain+scale"}


def test_a_session_and_a_query_take_metacommands(device):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        model (float[n, 8] a, float[8, 8] b) => (float[n, 8] y) { y = MatMul(a, b) }
    """)
    mine, a, b = [metacommand()], random(3, 8), random(8, 8)
    support = device.query(ops.matmul, (a.shape, a.dtype), b, metacommands=mine)
    session = anygpu.Session(model, device, metacommands=mine)
    assert_close(session.run({"a": a, "b": b})["y"], a @ b)
    assert kernels(session.report().dispatches) == kernels(support.dispatches) == ["product"]


@pytest.mark.parametrize("change", [("k = 0", "k = 1"), ("id.x] = sum", "id.x + 1] = sum")])
def test_a_wrong_metacommand_is_passed_over(device, change):
    check(device, ops.matmul, random(6, 5), random(5, 8), metacommands=[metacommand()])
    wrong = [metacommand(PRODUCT.replace(*change))]
    with pytest.warns(anygpu.FallbackWarning, match="fails the test of product"):
        dispatches = check(device, ops.matmul, random(6, 5), random(5, 8), metacommands=wrong)
    assert kernels(dispatches) == ["scalar_product"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_columns": 3}, "does not apply to its sample"),
        ({"finish": lambda y: y[0]}, "must return"),
        ({"finish": ops.softmax}, "but this one uses softmax"),
        ({"source": PRODUCT.replace("sum = 0", "sum = misspelt")}, "misspelt"),
    ],
)
def test_a_mistake_in_a_metacommand_is_an_error(device, options, message):
    graph, outputs = build(ops.matmul, [random(6, 5), random(5, 8)])
    program = device.compile(graph, outputs, metacommands=[metacommand(**options)])
    with pytest.raises(anygpu.Error, match=message):
        program(x0=random(6, 5), x1=random(5, 8))


@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_a_metacommand_gets_dense_operands_whatever_their_layout(device, precision):
    product = metacommand()._function

    def pointwise(x, weights, *, stride, padding, dilation, groups):
        pixels = ops.reshape(ops.transpose(x, (0, 2, 3, 1)), (-1, x.shape[1]))
        y = product(pixels, ops.transpose(weights[:, :, 0, 0], (1, 0)))
        return ops.transpose(ops.reshape(y, (x.shape[0], *x.shape[2:], -1)), (0, 3, 1, 2))

    def function(x):
        x = ops.relu(ops.conv(x, x.graph.constant(random(16, 3, 1, 1))))
        return ops.conv(x, x.graph.constant(random(8, 16, 3, 3)), padding=1)

    mine = anygpu.Metacommand(
        ops.conv,
        pointwise,
        when=lambda device, x, weights, **attributes: weights.shape[2:] == (1, 1),
        sample=lambda graph: function(graph.input("x", (1, 3, 4, 4))),
    )
    options = {"precision": precision, "metacommands": [mine], "tolerance": 2e-2}
    dispatches = check(device, function, random(2, 3, 5, 6), **options)
    assert "pointwise" in kernels(dispatches[:-1]) and kernels(dispatches)[-1] != "pointwise"
