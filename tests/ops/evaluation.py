"""Runs the NumPy definitions with every size a symbol. Inferred shapes must be the real ones."""

from anygpu.ir import sizes
from anygpu.ir.graph import Graph
from anygpu.ir.interpret import interpret
from anygpu.ir.sizes import Symbol
from tests.ops.rows.row import listed


def evaluate_all(function, *arrays):
    graph, given = Graph(), {}
    examples = graph.guards.examples
    for i, array in enumerate(arrays):
        shape = [Symbol(f"x{i}_{axis}") for axis in range(array.ndim)]
        examples.update(zip(shape, array.shape, strict=True))
        given[graph.input(f"x{i}", shape, array.dtype)] = array
    outputs = listed(function(*given))
    results = interpret(outputs, given, examples)
    for y, result in zip(outputs, results, strict=True):
        assert result.shape == tuple(sizes.evaluate(size, examples) for size in y.shape)
    return results


def evaluate(function, *arrays):
    (result,) = evaluate_all(function, *arrays)
    return result
