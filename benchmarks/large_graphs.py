"""ONNX models of any number of nodes, in the shapes that make a compiler's time grow fastest."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

WIDTH, ROWS = 16, 8


class Network:
    """Values are names, and have the shape (rows, WIDTH) unless a family says otherwise."""

    def __init__(self, length: int, symbolic: bool) -> None:
        self._length, self._symbolic = length, symbolic
        self._random = np.random.default_rng(0)
        self._inputs: list[onnx.ValueInfoProto] = []
        self._weights: list[onnx.TensorProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self.feeds: dict[str, Any] = {}

    @property
    def is_short(self) -> bool:
        return len(self._nodes) < self._length

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._stored(x) for x in inputs]
        name = f"n{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def _stored(self, data: Any) -> str:
        array = np.asarray(data)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self._weights.append(numpy_helper.from_array(array, f"w{len(self._weights)}"))
        return self._weights[-1].name

    def weights(self, *shape: int) -> Any:
        return self._random.standard_normal(shape) / WIDTH

    def input(self, rows: str = "rows", tail: tuple[int, ...] = (WIDTH,)) -> str:
        name, shape = f"x{len(self._inputs)}", [rows if self._symbolic else ROWS, *tail]
        self._inputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        self.feeds[name] = self._random.standard_normal((ROWS, *tail)).astype(np.float32)
        return name

    def dense(self, x: str) -> str:
        return self("MatMul", x, self.weights(WIDTH, WIDTH))

    def many(self, make: Callable[[], str]) -> list[str]:
        made = []
        while self.is_short:
            made.append(make())
        return made

    def chain(self, x: str, step: Callable[[str], str]) -> str:
        while self.is_short:
            x = step(x)
        return x

    def model(self, outputs: list[str]) -> onnx.ModelProto:
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self._nodes, "large", self._inputs, results, self._weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


Family = Callable[[Network], str | list[str]]
FAMILIES: dict[str, Family] = {}


def _family(function: Family) -> Family:
    FAMILIES[function.__name__] = function
    return function


def build(family: str, nodes: int, symbolic: bool) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """A model of about that many nodes, and its inputs."""
    net = Network(nodes, symbolic)
    outputs = FAMILIES[family](net)
    return net.model([outputs] if isinstance(outputs, str) else outputs), net.feeds


@_family
def elementwise(net: Network) -> str:
    return net.chain(net.input(), lambda x: net("Abs", net("Sub", net("Mul", x, 0.75), 0.5)))


def _shuffled(net: Network, x: str) -> str:
    return net("Reshape", net("Transpose", net("Reshape", x, [-1, 2, 8]), perm=[2, 0, 1]), [-1, 16])


@_family
def views(net: Network) -> str:
    return net.chain(net.input(), lambda x: _shuffled(net, x))


@_family
def views_and_arithmetic(net: Network) -> str:
    return net.chain(net.input(), lambda x: net("Neg", _shuffled(net, x)))


@_family
def crops(net: Network) -> str:
    """Each size is a function of the one before, which does not simplify."""

    def step(x: str) -> str:
        return net("Pad", net("Slice", x, [1], [2**62], [0]), [0, 0, 1, 0], 0.5)

    return net.chain(net.input(), step)


@_family
def diamonds(net: Network) -> str:
    x = net.chain(net.input(), lambda x: net("Max", net("Neg", x), net("Mul", x, 0.5)))
    return net("Add", x, net.dense(x))


@_family
def residual(net: Network) -> str:
    def block(x: str) -> str:
        hidden = net("Relu", net("Add", net.dense(x), net.weights(WIDTH)))
        return net("Sub", net("Mul", x, 0.9), net.dense(hidden))

    return net.chain(net.input(), block)


@_family
def transformer(net: Network) -> str:
    def norm(x: str) -> str:
        return net("LayerNormalization", x, 1 + net.weights(WIDTH), net.weights(WIDTH))

    def heads(x: str, order: list[int]) -> str:
        return net("Transpose", net("Reshape", net.dense(x), [0, 2, -1]), perm=order)

    def layer(x: str) -> str:
        scores = net("MatMul", heads(x, [1, 0, 2]), heads(x, [1, 2, 0]))
        mixed = net("MatMul", net("Softmax", net("Mul", scores, 0.35)), heads(x, [1, 0, 2]))
        joined = net("Reshape", net("Transpose", mixed, perm=[1, 0, 2]), net("Shape", x))
        x = norm(net("Add", x, net.dense(joined)))
        gate = net.dense(x)
        gelu = net("Mul", gate, net("Add", net("Erf", net("Div", gate, 2**0.5)), 1.0))
        return norm(net("Add", x, net.dense(net("Mul", gelu, net.dense(x)))))

    return net.chain(net.input(), layer)


@_family
def gates(net: Network) -> str:
    """GELU, whose product takes in another factor first."""

    def block(x: str) -> str:
        gate = net.dense(x)
        scaled = net("Mul", gate, net("Tanh", x))
        return net("Mul", scaled, net("Add", net("Erf", net("Div", gate, 2**0.5)), 1.0))

    return net.chain(net.input(), block)


@_family
def convolutions(net: Network) -> str:
    def block(x: str) -> str:
        y = net("Conv", x, net.weights(8, 8, 3, 3), pads=[1] * 4)
        y = net("BatchNormalization", y, *(1 + net.weights(8) for _ in range(4)))
        return net("Tanh", net("Add", x, y))

    return net.chain(net.input(tail=(8, 4, 4)), block)


@_family
def summed_branches(net: Network) -> str:
    x = net.input()
    return net("Sum", *net.many(lambda: net.dense(net("Relu", net.dense(x)))))


@_family
def joined_branches(net: Network) -> str:
    x = net.input()
    branches = net.many(lambda: net("Softmax", net("Add", x, net.weights(WIDTH))))
    return net("Concat", *branches, axis=1)


@_family
def inputs(net: Network) -> str:
    """Each has a size of its own."""
    parts = net.many(lambda: net("Softmax", net.input(f"rows{len(net.feeds)}")))
    return net("Concat", *parts, axis=0)


@_family
def outputs(net: Network) -> list[str]:
    x = net.input()
    return net.many(lambda: net("Add", x, net.weights(WIDTH)))


@_family
def skips(net: Network) -> str:
    """As in a U-Net, each value of the first half is read again in the second."""
    x, kept = net.input(), []
    while net.is_short:
        kept.append(x := net("Softmax", x))
        net("Identity", x)  # holds the place of its reader
    for earlier in reversed(kept):
        x = net("Softmax", net("Add", x, earlier))
    return x


@_family
def shape_arithmetic(net: Network) -> str:
    def step(n: str) -> str:
        half = net("Cast", net("Ceil", net("Mul", net("Cast", n, to=1), 0.5)), to=7)
        return net("Max", net("Add", net("Div", net("Add", n, [3]), [2]), half), [2])

    x = net.input()
    size = net.chain(net("Shape", x, end=1), lambda n: net("Mod", step(n), [13]))
    return net("Tile", x, net("Concat", size, [1], axis=0))


@_family
def polynomials(net: Network) -> str:
    """Multiplied out, each size would have twice the degree of the one before."""

    def step(n: str) -> str:
        return net("Mod", net("Abs", net("Mul", n, net("Add", n, [1]))), [13], fmod=1)

    x = net.input()
    return net("Tile", x, net("Concat", net.chain(net("Shape", x, end=1), step), [1], axis=0))


@_family
def counters(net: Network) -> str:
    """An unrolled loop, whose index is a constant that is computed from the one before."""
    x, index = net.input(), net("Constant", value_ints=[0])
    while net.is_short:
        start, index = index, net("Mod", net("Add", index, [1]), [WIDTH])
        x = net("Tanh", net("Add", x, net("Slice", x, start, net("Add", start, [1]), [1])))
    return x


@_family
def computed_constants(net: Network) -> str:
    """They are too much larger than what they are computed from to be folded."""
    table = net("Add", net.weights(4096, 1), net.weights(WIDTH))
    table = net.chain(table, lambda y: net("Abs", net("Sub", y, 0.25)))
    return net("MatMul", net.input(), net("Transpose", table))


def _either(net: Network, condition: str, x: str) -> str:
    def branch(op: str) -> onnx.GraphProto:
        nodes = [helper.make_node(op, [x], [name := f"{x}_{op}"])]
        return helper.make_graph(nodes, op, [], [onnx.ValueInfoProto(name=name)])

    return net("If", condition, then_branch=branch("Neg"), else_branch=branch("Abs"))


@_family
def branches_on_sizes(net: Network) -> str:
    x = net.input()
    return net.chain(x, lambda y: _either(net, net("Less", net("Size", y), 1000), y))


@_family
def branches_on_data(net: Network) -> str:
    """Each condition ends a stage."""

    def step(x: str) -> str:
        x = net("Relu", net("Add", net.dense(x), net.weights(WIDTH)))
        return _either(net, net("Less", net("ReduceMax", x, keepdims=0), 100.0), x)

    return net.chain(net.input(), step)


@_family
def fallbacks(net: Network) -> str:
    """Each sequence ends a stage, and is made on the CPU."""

    def step(x: str) -> str:
        x = net("Add", net.dense(x), net.weights(WIDTH))
        return net("ConcatFromSequence", net("SequenceConstruct", x), axis=0)

    return net.chain(net.input(), step)
