"""RNN, GRU and LSTM, in both variants."""

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.ops.recurrence import GATES, Activation, recurrent
from anygpu.ops.recurrence_gradients import ADJOINT
from tests.checking import build, check, random

SIGMOID, TANH = Activation("sigmoid"), Activation("tanh")
FUNCTIONS = {1: [TANH], 3: [SIGMOID, TANH], 4: [SIGMOID, TANH, TANH]}


def run(device, cell, steps, hidden, *, functions=None, dtype="float32", reverse=False, **options):
    gates = GATES[cell]
    arrays = [
        random(steps, 3, gates * hidden),
        random(gates * hidden, hidden) / (2 * hidden**0.5),
        random(3, hidden * (2 if gates == 4 else 1)),
        random(3, hidden, seed=1) / 4,
    ]

    def layer(*operands):
        return recurrent(cell, functions or FUNCTIONS[gates], *operands, reverse=reverse)

    lengths = np.int32([steps, steps // 2, 0])
    return check(device, layer, *(x.astype(dtype) for x in arrays), lengths, **options)


@pytest.mark.parametrize("cell", GATES)
@pytest.mark.parametrize("variant", ["resident", "stepped"])
def test_cells(any_device, cell, variant):
    dispatches = run(any_device, cell, 5, 37, prefer=f"* {variant}")
    assert f"recurrent {variant}" in [dispatch.kernel for dispatch in dispatches]


@pytest.mark.parametrize("cell", ["gru", "lstm"])
@pytest.mark.parametrize(("steps", "hidden"), [(0, 3), (601, 127), (19, 261)])
def test_long_and_wide(device, cell, steps, hidden):
    run(device, cell, steps, hidden, reverse=True)


@pytest.mark.parametrize("hidden", [5, 131])
def test_symbolic_sizes_in_float16(any_device, hidden):
    run(any_device, "lstm", 7, hidden, dtype="float16", symbolic=[-3])


@pytest.mark.parametrize("hidden", [5, 300])
def test_float64_keeps_its_digits(device, hidden):
    arrays = [random(*x, dtype="float64") / 9 for x in [(4, 2, 3), (1, 4 * hidden, 3)]]
    arrays.append(random(1, 4 * hidden, hidden, dtype="float64") / 9)
    graph = build(lambda *operands: ops.lstm(*operands)[0], arrays)
    inputs = {f"x{n}": x for n, x in enumerate(arrays)}
    ours, right = (x.compile(*graph).run(inputs)["y0"] for x in (device, anygpu.Device("cpu")))
    np.testing.assert_allclose(ours, right, rtol=0, atol=1e-15)


def test_other_activations(device):
    functions = [
        Activation("hardsigmoid", 0.2, 0.5),
        Activation("elu", 0.7, clip=1.5),
        Activation("softplus"),
    ]
    run(device, "lstm", 4, 9, functions=functions)


@pytest.mark.parametrize(
    ("variant", "gates", "steps"), [("resident", 4, 131), ("stepped", 3, 5), ("stepped", 1, 1)]
)
def test_gradients_through_time(any_device, variant, gates, steps):
    has_cell, hidden = gates == 4, 37

    def adjoint(terms, weights):
        shape = (*terms.shape[:2], (gates + 1) * hidden)
        return terms.graph.add(ADJOINT, [terms, weights], terms.dtype, shape, has_cell=has_cell)

    terms = random(steps, 3, (2 + gates + 2 * has_cell) * hidden) / 3
    weights = random(hidden, gates * hidden) / 12
    dispatches = check(any_device, adjoint, terms, weights, prefer=f"* {variant}", symbolic=[-3])
    assert f"recurrent_adjoint {variant}" in [dispatch.kernel for dispatch in dispatches]
