"""Small models for the soak, with inputs whose sizes change from run to run."""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from benchmarks.models import Array, Inputs

WIDTH, HEADS, WORDS = 64, 2, 500
DEPTH = WIDTH // HEADS

_NOISE = np.random.default_rng(0).standard_normal(1 << 18, np.float32)
_TOKENS = np.random.default_rng(1).integers(0, WORDS, 1 << 14)


@dataclass(frozen=True)
class Subject:
    """`visit` gives the inputs of some runs, each of which may depend on those before it."""

    model: bytes
    visit: Callable[[random.Random], Iterator[Inputs]]
    carried: Mapping[str, str] = field(default_factory=dict)


def _some(pool: Array, dice: random.Random, *shape: int) -> Array:
    """Drawing new numbers would take longer than the run."""
    count = int(np.prod(shape))
    start = dice.randrange(pool.size - count)
    return pool[start : start + count].reshape(shape)


def _model(signature: str, body: str, **shapes: tuple[int, ...]) -> bytes:
    """`shapes` are those of its weights, which are random."""
    header = '<ir_version: 10, opset_import: ["": 20]>'
    model = onnx.parser.parse_model(f"{header} soak {signature} {{ {body} }}")
    generator = np.random.default_rng(2)
    for name, shape in shapes.items():
        fan_in = shape[0] if len(shape) == 2 else np.prod(shape[1:])
        weight = np.float32(generator.standard_normal(shape) / np.sqrt(fan_in))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model.SerializeToString()


def _heads(name: str) -> str:
    return f"""{name}0 = MatMul(normed, w{name})  {name}1 = Reshape({name}0, split)
        {name} = Transpose<perm = [0, 2, 1, 3]>({name}1)"""


def _layer(signature: str, keys_and_values: str) -> bytes:
    """A transformer's. `keys_and_values` makes those from `k` and `v`."""
    body = f"""
        split = Constant<value = int64[4] {{0, 0, {HEADS}, {DEPTH}}}>()
        join = Constant<value = int64[3] {{0, 0, {WIDTH}}}>()
        scale = Constant<value_float = {DEPTH**-0.5}>()
        x = Gather(words, tokens)  normed = LayerNormalization(x, gain)
        {_heads("q")}  {_heads("k")}  {_heads("v")}  {keys_and_values}
        turned = Transpose<perm = [0, 1, 3, 2]>(keys)  products = MatMul(q, turned)
        scores = Mul(products, scale)  shares = Softmax(scores)  mixed = MatMul(shares, values)
        back = Transpose<perm = [0, 2, 1, 3]>(mixed)  joined = Reshape(back, join)
        attended = Add(x, joined)  wide = MatMul(attended, up)  active = Gelu(wide)
        narrow = MatMul(active, down)  y = Add(attended, narrow)"""
    square = dict.fromkeys(("wq", "wk", "wv"), (WIDTH, WIDTH))
    others = {"up": (WIDTH, 2 * WIDTH), "down": (2 * WIDTH, WIDTH), "gain": (WIDTH,)}
    return _model(signature, body, words=(WORDS, WIDTH), **square, **others)


def encoder() -> Subject:
    def visit(dice: random.Random) -> Iterator[Inputs]:
        yield {"tokens": _some(_TOKENS, dice, dice.randint(2, 4), dice.randint(5, 128))}

    signature = f"(int64[batch, length] tokens) => (float[batch, length, {WIDTH}] y)"
    return Subject(_layer(signature, "keys = Identity(k)  values = Identity(v)"), visit)


def decoder() -> Subject:
    def visit(dice: random.Random) -> Iterator[Inputs]:
        past = dice.randint(2, 200)
        caches = {name: _some(_NOISE, dice, 1, HEADS, past, DEPTH) for name in ("pk", "pv")}
        for _ in range(dice.randint(2, 40)):
            yield {"tokens": _some(_TOKENS, dice, 1, 1), **caches}
            caches = {}

    old, new = (f"float[1, {HEADS}, {length}, {DEPTH}]" for length in ("past", "total"))
    signature = f"""(int64[1, 1] tokens, {old} pk, {old} pv)
        => (float[1, 1, {WIDTH}] y, {new} keys, {new} values)"""
    appends = "keys = Concat<axis = 2>(pk, k)  values = Concat<axis = 2>(pv, v)"
    return Subject(_layer(signature, appends), visit, {"keys": "pk", "values": "pv"})


def convnet() -> Subject:
    def visit(dice: random.Random) -> Iterator[Inputs]:
        yield {"x": _some(_NOISE, dice, 1, 3, dice.randint(34, 96), dice.randint(34, 96))}

    body = """
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, first)  b = Relu(a)
        c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
        d = Conv<pads = [1, 1, 1, 1]>(c, second)  e = Add(c, d)  y = Relu(e)"""
    signature = "(float[1, 3, height, width] x) => (float[1, 16, rows, columns] y)"
    return Subject(_model(signature, body, first=(16, 3, 3, 3), second=(16, 16, 3, 3)), visit)


def control() -> Subject:
    """A branch on a computed value, a loop, and a size that depends on the data."""

    def visit(dice: random.Random) -> Iterator[Inputs]:
        x = _some(_NOISE, dice, dice.randint(257, 1024))
        yield {"x": x, "turns": np.array(dice.randint(1, 3))}

    body = """
        zero = Constant<value_float = 0.0>()  first = Constant<value_int = 0>()
        go = Constant<value = bool {1}>()
        head = Gather(x, first)  rises = Greater(head, zero)
        chosen = If(rises) <
            then_branch = up () => (float[n] a) { a = Tanh(x) },
            else_branch = down () => (float[n] b) { b = Sin(x) }>
        turned = Loop(turns, go, chosen) <
            body = turn (int64 i, bool c, float[n] v) => (bool d, float[n] w) {
                d = Identity(c)  w = Add(v, x) }>
        positive = Greater(x, zero)  y = Compress(turned, positive)"""
    return Subject(_model("(float[n] x, int64 turns) => (float[kept] y)", body), visit)


SUBJECTS = {each.__name__: each for each in (encoder, convnet, decoder, control)}
