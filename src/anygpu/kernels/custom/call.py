"""The operations that stand for a call of a custom kernel in a graph."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygpu.backends.base import Capabilities, Feature
from anygpu.errors import InputError, UnsupportedError
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Kind, Op, Value
from anygpu.ir.sizes import Shape, Size
from anygpu.kernels.custom.source import Source
from anygpu.kernels.problem import Stored


@dataclass(frozen=True, eq=False)
class Call:
    name: str
    source: Source
    numpy: Callable[..., Any] | None
    results: tuple[Stored, ...]  # where the outputs lie in scratch memory, if they have to
    groups: tuple[Size, Size, Size]
    zeroed: bool

    def obstacle(self, capabilities: Capabilities | None) -> str | None:
        """Why a GPU with such capabilities, or else the CPU, cannot run it."""
        if capabilities is None:
            return None if self.numpy else f"the kernel {self.name!r} has no NumPy definition"
        for feature in self.source.needs:
            if feature not in capabilities.features:
                return f"the kernel {self.name!r} needs {feature}, which the device lacks"
        most = capabilities.buffers - 1  # the status word takes one
        if (
            len(self.source.buffers) > most
            and Feature.DEVICE_ADDRESSES not in capabilities.features
        ):
            return (
                f"the kernel {self.name!r} has more than the {most} buffers that the device binds"
            )
        return None


def _definition(
    *arrays: Array, call: Call, number: int, shape: Shape, parameters: tuple[float, ...]
) -> Array:
    if call.numpy is None:
        raise UnsupportedError(call.obstacle(None))
    keywords = dict(zip(call.source.parameters, parameters, strict=True))
    named = inspect.signature(call.numpy).parameters if keywords else {}
    if not any(x.kind is inspect.Parameter.VAR_KEYWORD for x in named.values()):
        keywords = {name: value for name, value in keywords.items() if name in named}

    returned = call.numpy(*arrays, **keywords)
    results = returned if isinstance(returned, tuple | list) else [returned]
    if len(results) != len(call.results) or np.shape(results[number]) != shape:
        raise InputError(
            f"the NumPy definition of {call.name!r} gives shapes {[np.shape(x) for x in results]}, "
            f"but output {number} of {len(call.results)} must be {shape}"
        )
    return np.asarray(results[number], call.results[number].dtype)


def output(inputs: tuple[Value, ...], call: Call, number: int, parameters: object) -> Value:
    result = call.results[number]
    attrs = {"call": call, "number": number, "shape": result.shape, "parameters": parameters}
    op = FURTHER_OUTPUT if number else CUSTOM
    return inputs[0].graph.add(op, inputs, result.dtype, result.shape, **attrs)


def _pick(*inputs: Value, call: Call, number: int, shape: Shape, parameters: object) -> Value:
    first, dtype = output(inputs, call, 0, parameters), call.results[number].dtype
    return first.graph.add(LEFT_BEHIND, [first], dtype, shape, call=call, number=number)


def _only_on_the_device(first: Array, call: Call, number: int) -> Array:
    raise UnsupportedError(f"output {number} of {call.name!r} lies in a device's scratch memory")


# A value is one tensor. So the kernel is the node of its first output, and for a GPU each further
# one becomes a node that waits for that, and then takes what the kernel left in scratch memory.
CUSTOM = Op("custom", Kind.KERNEL, _definition, foldable=False)
FURTHER_OUTPUT = Op("custom", Kind.KERNEL, _definition, _pick, foldable=False)
LEFT_BEHIND = Op("custom_output", Kind.KERNEL, _only_on_the_device, foldable=False)


def call_of(value: Value) -> Call | None:
    return value.attrs["call"] if value.op in (CUSTOM, FURTHER_OUTPUT) else None
