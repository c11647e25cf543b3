"""A bad argument gets a message that names it."""

import re

import numpy as np
import pytest

from anygpu import Device, ops
from anygpu.errors import InputError
from anygpu.ir.graph import Graph
from anygpu.ir.interpret import interpret

MISTAKES = {
    "shapes [2, 3, 4] and [2, 3] do not broadcast": lambda x: x + x[..., 0],
    "add needs operands of one type, but got float32 and int32": lambda x: x + ops.cast(x, "int32"),
    "sqrt is not defined for int32": lambda x: ops.sqrt(ops.cast(x, "int32")),
    "cannot reshape [2, 3, 4] to [5, -1]": lambda x: ops.reshape(x, (5, -1)),
    "beside a 0, the -1 could be any size": lambda x: ops.reshape(x[:0], (-1, 0)),
    "axis 3 is out of range for a tensor of rank 3": lambda x: ops.softmax(x, 3),
    "cannot multiply [2, 3, 4] by [2, 3, 4]": lambda x: x @ x,
    "the equation 'ij->k' does not fit [[2, 3, 4]]": lambda x: ops.einsum("ij->k", x),
    "unknown interpolation 'area'": lambda x: ops.resize(x, [2], mode="area"),
    "cannot resize by -1": lambda x: ops.resize(x, scales=[-1]),
    "a window of [5] does not fit": lambda x: ops.max_pool(x, 5),
    "cannot take 5 elements": lambda x: ops.top_k(x, 5),
    "expected square matrices, but got [2, 3, 4]": ops.determinant,
    "cannot transform axis 1 of [2, 3, 4]": ops.dft,
    "the grid [2, 3, 4] does not fit [2, 3, 4]": lambda x: ops.grid_sample(x, x),
    "a random key is uint32[2], but got float32[2, 3, 4]": lambda x: ops.random_normal(x, [1]),
    "Philox's state is uint32[6], but got float32[2, 3, 4]": lambda x: ops.philox(x, [1]),
    "the gradient is float32[3, 4], but the result is float32[2, 3, 4]": lambda x: ops.relu_grad(
        x[0], x
    ),
    "unknown padding mode 'mirror'; it may be constant, edge": lambda x: ops.pad(
        x, [], mode="mirror"
    ),
    "[2, 3, 4] does not hold the patches of an image of [9]": lambda x: ops.fold(x, [9], 3),
    "boxes [3, 4] and their images [4] do not fit": lambda x: ops.roi_pool(
        x[None], x[0], x[0, 0], 1
    ),
    "[3, 4] does not fit blocks of [2] in [2, 3, 4]": lambda x: ops.quantize(x, x[0], block=[2]),
    "int8 does not divide into integers of 3 bits": lambda x: ops.pack_bits(ops.cast(x, "int8"), 3),
    "forward weights [2, 3, 4] do not fit the input [2, 3, 4]": lambda x: ops.gru(x, x, x),
    "past_lengths needs past keys": lambda x: ops.multi_head_attention(
        x, x, x, heads=2, past_lengths=x
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises(InputError, match=re.escape(message)):
        MISTAKES[message](Graph().input("x", (2, 3, 4)))


def test_a_scatter_out_of_range_fails_the_run():
    graph = Graph()
    x = graph.constant([1.0, 2.0])
    y = ops.scatter_elements(x, graph.constant([0, 2]), x)
    with pytest.raises(InputError, match="index 2 is out of range for an axis of size 2"):
        interpret([y], {}, {})


def test_a_primitive_counts_its_operands():
    with pytest.raises(TypeError, match=re.escape("add(a, b, /) got 1 operands")):
        ops.add(Graph().input("x", (2,)))


def test_a_symbolic_size_must_fit_the_type_that_it_takes():
    graph = Graph()
    x = graph.input("x", ["n"], "int8")
    program = Device("cpu").compile(graph, {"y": x + x.shape[0]})
    assert program(x=np.zeros(127, "int8"))["y"][0] == 127
    with pytest.raises(InputError, match="the size n is not a value of int8, with n = 128"):
        program(x=np.zeros(128, "int8"))
