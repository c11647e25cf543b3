"""Hands a node, or each node of a subgraph, to its operator's function."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import UnionType
from typing import Any, Union, get_args, get_origin

import numpy as np
import onnx_ir

from anygpu.errors import Error, ModelError, UnsupportedError
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Graph, Value
from anygpu.ir.sizes import Size
from anygpu.onnx.registry import OPERATORS, Context, Custom, entry_of

_ATTRIBUTE_TYPES: dict[Any, tuple[str, ...]] = {
    int: ("INT",),
    float: ("FLOAT", "INT"),
    str: ("STRING",),
    np.ndarray: ("TENSOR",),
    onnx_ir.Graph: ("GRAPH",),
}


def decoded(array: Array) -> Array:
    """A file holds strings as UTF-8. They become objects of type `str`, as in ONNX Runtime."""
    if array.dtype.kind not in "SO":
        return array
    items = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in array.flat]
    return np.array(items, object).reshape(array.shape)


def _attribute(attribute: onnx_ir.Attr) -> Any:
    if attribute.type is onnx_ir.AttributeType.TENSOR:
        return decoded(attribute.value.numpy())
    if attribute.type in (onnx_ir.AttributeType.GRAPH, onnx_ir.AttributeType.STRING):
        return attribute.value
    return tuple(attribute.value) if isinstance(attribute.value, Sequence) else attribute.value


def attribute_obstacle(signature: inspect.Signature, names: Iterable[str]) -> str | None:
    for name in names:
        parameter = signature.parameters.get(name)
        if parameter is None or parameter.kind is not parameter.KEYWORD_ONLY or name == "context":
            return f"the attribute {name!r} is not implemented"
    return None


@functools.cache
def _attribute_types(annotation: Any) -> tuple[str, ...]:
    """The names of ONNX's types that a parameter takes, the proper one first. Empty for any."""
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        each = [_attribute_types(x) for x in inner if x is not type(None)]
        return tuple(name for names in each for name in names) if all(each) else ()
    if origin in (tuple, Sequence) and inner:
        return tuple(f"{name}S" for name in _attribute_types(inner[0]))
    return _ATTRIBUTE_TYPES.get(origin or annotation, ())


def _check_attribute_types(node: onnx_ir.Node, signature: inspect.Signature) -> None:
    for name, attribute in node.attributes.items():
        allowed = _attribute_types(signature.parameters[name].annotation)
        if allowed and attribute.type.name not in allowed:
            raise ModelError(
                f"its attribute {name!r} must be of type {allowed[0]}, but is {attribute.type.name}"
            )


def attributes_of(
    node: onnx_ir.Node, signature: inspect.Signature, *, typed: bool = True
) -> dict[str, Any]:
    """The node's attributes, each of which the function must take, and if `typed` as annotated."""
    if reason := attribute_obstacle(signature, node.attributes):
        raise UnsupportedError(reason)
    if typed:
        _check_attribute_types(node, signature)
    return {name: _attribute(attribute) for name, attribute in node.attributes.items()}


def _is_missing(argument: object, parameter: inspect.Parameter) -> bool:
    if parameter.kind is inspect.Parameter.VAR_POSITIONAL and isinstance(argument, tuple):
        return None in argument
    return argument is None and type(None) not in get_args(parameter.annotation)


def _no_seed() -> Size:
    raise UnsupportedError("random numbers need a seed for each run")


def import_node(
    graph: Graph,
    node: onnx_ir.Node,
    inputs: Sequence[Value | None],
    opsets: Mapping[str, int],
    seed: Callable[[], Size] = _no_seed,
    custom: Custom | None = None,
) -> list[Value | None]:
    """The values of the node's outputs. Raises UnsupportedError for what we cannot express."""
    if node.domain not in opsets:
        raise ModelError(f"the model imports no opset for the domain {node.domain!r}")
    if not node.outputs:
        raise ModelError("it has no outputs")
    opset = opsets[node.domain]
    key = (node.domain, node.op_type)
    own = custom.get(key) if custom else None
    entry = own or entry_of(key, opset)
    if entry is None:
        raise UnsupportedError(
            f"the operator is not implemented{f' in opset {opset}' * (key in OPERATORS)}"
        )

    parameters = entry.signature.parameters
    keywords = attributes_of(node, entry.signature, typed=own is None)
    if "context" in parameters:
        name, declared = node.outputs[0].name or "", [x.dtype for x in node.outputs]
        input_types = [None if x is None else (x.const_value or x).dtype for x in node.inputs]
        keywords["context"] = Context(
            graph, opsets, opset, len(node.outputs), seed, name, declared, input_types
        )

    arguments = list(inputs)
    while arguments and arguments[-1] is None:
        arguments.pop()
    try:
        bound = entry.signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise ModelError(f"its inputs or attributes do not fit the operator: {error}") from None
    for name, argument in bound.arguments.items():
        if _is_missing(argument, parameters[name]):
            raise ModelError(f"its input {name!r} is missing")

    try:
        result = entry.function(*arguments, **keywords)
    except Error:
        raise
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        # A rank or an attribute that the specification forbids, and that has no check of its own.
        shapes = [None if x is None else list(x.shape) for x in arguments]
        raise ModelError(f"inputs of shapes {shapes} do not fit its attributes: {error}") from error
    values = [result] if isinstance(result, Value) else list(result)
    values += [None] * (len(node.outputs) - len(values))
    for position, (output, value) in enumerate(zip(node.outputs, values, strict=False)):
        if value is None and (output.uses() or output.is_graph_output()):
            raise UnsupportedError(f"its output {position} is not implemented")
    return values[: len(node.outputs)]


def import_body(
    graph: Graph,
    body: onnx_ir.Graph,
    arguments: Sequence[Value],
    outer: Mapping[onnx_ir.Value, Value],
    opsets: Mapping[str, int],
    seed: Callable[[], Size] = _no_seed,
) -> list[Value]:
    """The outputs of a subgraph, which may read the `outer` values."""
    if len(body.inputs) != len(arguments):
        raise ModelError(f"its graph {body.name!r} must have {len(arguments)} inputs")
    values: dict[onnx_ir.Value | None, Value | None] = {None: None}
    values.update([*outer.items(), *zip(body.inputs, arguments, strict=True)])
    for weight in body.initializers.values():
        if weight.const_value is not None:
            values[weight] = graph.constant(weight.const_value.numpy())
    for node in body:
        if not all(source in values for source in node.inputs):
            raise UnsupportedError(f"its graph {body.name!r} reads values from outside")
        inputs = [values[source] for source in node.inputs]
        results = import_node(graph, node, inputs, opsets, seed)
        values.update(zip(node.outputs, results, strict=True))
    outputs = [x for x in map(values.get, body.outputs) if x is not None]
    if len(outputs) != len(body.outputs):
        raise ModelError(f"its graph {body.name!r} does not compute its output")
    return outputs


def import_graph(context: Context, body: onnx_ir.Graph, x: Value) -> Value:
    """Apply a graph of one input and one output, which reads nothing from around it."""
    if len(body.inputs) != 1 or len(body.outputs) != 1:
        raise ModelError(f"its graph {body.name!r} must have one input and one output")
    return import_body(context.graph, body, [x], {}, context.opsets, context.seed)[0]
