"""Rebuilds a graph with some of its values replaced."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from anygpu.ir.graph import Value, walk

Rule = Callable[[Value], Value | None]


def with_inputs(value: Value, inputs: Iterable[Value]) -> Value:
    """The same operation on other inputs of the same types and shapes."""
    inputs = tuple(inputs)
    if inputs == value.inputs:  # by identity
        return value
    with value.graph.origin(value.origin):
        return value.graph.add(value.op, inputs, value.dtype, value.shape, **value.attrs)


def rebuild(outputs: Sequence[Value], rule: Callable[[Value, Value], Value | None]) -> list[Value]:
    """Offer `rule` each value, as it was and with its inputs already rebuilt."""
    rebuilt: dict[Value, Value] = {}
    with outputs[0].graph.origin(()) if outputs else contextlib.nullcontext():
        for old in walk(outputs):
            old.graph.current_origin = old.origin
            new = with_inputs(old, map(rebuilt.__getitem__, old.inputs))
            replacement = rule(old, new)
            rebuilt[old] = new if replacement is None else replacement
    return [rebuilt[value] for value in outputs]


def rewrite(outputs: Sequence[Value], *rules: Rule) -> list[Value]:
    """Replace each value with the answer of the first rule that has one."""

    def first(_: Value, value: Value) -> Value | None:
        for rule in rules:
            if (new := rule(value)) is not None:
                return new
        return None

    return rebuild(outputs, first)


def users(outputs: Sequence[Value]) -> dict[Value, list[Value | None]]:
    """Who reads each value. None stands for the caller, who reads the outputs."""
    result: dict[Value, list[Value | None]] = defaultdict(list)
    for value in walk(outputs):
        for source in dict.fromkeys(value.inputs):
            result[source].append(value)
    for value in outputs:
        result[value].append(None)
    return result


def origins(result: Value, operands: Iterable[Value]) -> list[str]:
    """The front end's nodes that compute `result` from `operands`."""
    boundary = set(operands)
    inside = walk([result], stop=lambda value: value in boundary)
    return [
        name for value in inside if value.inputs and value not in boundary for name in value.origin
    ]
