"""What the importer accepts and refuses. These need no device."""

import inspect
import re

import numpy as np
import onnx_ir
import pytest
from onnx import defs

from anygpu.errors import InputError, ModelError, UnsupportedError
from anygpu.ir.graph import Graph
from anygpu.ir.interpret import interpret
from anygpu.onnx import operators
from anygpu.onnx.nodes import import_node
from anygpu.onnx.registry import OPERATORS
from tests.onnx.cases import Case, integers, normal

X = normal(2, 3, 4)


def evaluate(case):
    model = onnx_ir.from_proto(case.build()[0])
    graph = Graph()
    inputs = [None if x is None else graph.constant(x) for x in case.inputs]
    return interpret(import_node(graph, model.graph[0], inputs, model.opset_imports), {}, {})


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (Case("Levitate", X), UnsupportedError, "the operator is not implemented"),
        (Case("Relu", X, slope=2), UnsupportedError, "the attribute 'slope' is not implemented"),
        (Case("Gelu", X, approximate="fast"), UnsupportedError, "its approximation is 'fast'"),
        (Case("Cast", X, to=8), UnsupportedError, "tensors of type STRING"),
        (Case("Add", X), ModelError, "missing a required argument: 'b'"),
        (Case("Add", None, X), ModelError, "its input 'a' is missing"),
        (Case("Concat", X, None, X, axis=0), ModelError, "its input 'parts' is missing"),
        (Case("Conv", X, normal(1, 2, 2)), InputError, "weights [1, 2, 2] in 1 groups do not fit"),
        (Case("AffineGrid", X, [1]), ModelError, "inputs of shapes [[2, 3, 4], [1]] do not fit"),
    ],
)
def test_refusals(case, error, message):
    with pytest.raises(error, match=re.escape(message)):
        evaluate(case)


def test_every_attribute_of_every_opset_is_a_parameter():
    assert operators.__all__
    refused = {"sparse_value", "value_string", "value_strings", "pool_strings"}
    missing = []
    for schema in defs.get_all_schemas_with_history():
        # The version that is in force at opset 7 is the oldest that counts.
        opset = max(schema.since_version, 1 if schema.domain else 7)
        entries = [e for e in OPERATORS.get((schema.domain, schema.name), []) if e.since <= opset]
        current = defs.get_schema(schema.name, opset, schema.domain)
        for entry in entries[:1]:
            parameters = entry.signature.parameters.values()
            keywords = {p.name for p in parameters if p.kind is inspect.Parameter.KEYWORD_ONLY}
            missing += [
                (schema.name, opset, n) for n in current.attributes.keys() - keywords - refused
            ]
    assert not missing


@pytest.mark.skipif(
    not defs.has("DequantizePacked"), reason="this onnx is too old to be the oracle"
)
@pytest.mark.parametrize(
    ("name", "elements", "size"),
    [
        ("q4_0", 32, 18),
        ("q4_1", 32, 20),
        ("q5_0", 32, 22),
        ("q5_1", 32, 24),
        ("q8_0", 32, 34),
        ("q8_1", 32, 36),
        ("iq4_nl", 32, 18),
        ("mxfp4", 32, 17),
        ("q2_k", 256, 84),
        ("q4_k", 256, 144),
        ("q5_k", 256, 176),
        ("q6_k", 256, 210),
    ],
)
def test_gguf_blocks(name, elements, size):
    data = integers(0, 256, 6 * size, dtype="uint8")
    attributes = {"format": f"gguf:{name}", "shape": [6, elements]}
    case = Case("DequantizePacked", data, opset=29, reference=True, **attributes)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(evaluate(case), case.expected(*case.build()), rtol=1e-6)
