"""The table of ONNX operators.

An operator is one function. The node's inputs are its positional parameters, with None for an
optional one that is absent. The node's attributes are its keyword-only parameters, with the
specification's defaults: strings as `str`, lists as tuples, tensors as arrays. A function that
has a keyword parameter `context` gets a `Context`. It returns a value, or one for each output.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import onnx_ir


from anygpu.errors import InputError, UnsupportedError
from anygpu.ir.graph import Graph, Value
from anygpu.ir.sizes import Size

K = TypeVar("K")
T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., "Value | Sequence[Value | None]"])


@dataclass(frozen=True)
class Context:
    graph: Graph
    opsets: Mapping[str, int]
    opset: int  # of the node's domain
    outputs: int  # how many the node lists
    seed: Callable[[], Size]  # gives a number below 2**31 that differs from run to run
    name: str  # of its first output, which no other node of its graph shares
    declared: "Sequence[onnx_ir.DataType | None]"  # its outputs' types, where the model has them
    input_types: "Sequence[onnx_ir.DataType | None]"  # likewise. A 4-bit weight's value is bytes


@dataclass(frozen=True)
class Entry:
    function: Callable[..., "Value | Sequence[Value | None]"]
    since: int
    signature: inspect.Signature


OPERATORS: dict[tuple[str, str], list[Entry]] = {}


def operator(*names: str, since: int = 1, domain: str = "") -> Callable[[Function], Function]:
    """Register a function for the opsets from `since` up to the next function's."""

    def register(function: Function) -> Function:
        for name in names:
            entries = OPERATORS.setdefault((domain, name), [])
            entries.append(Entry(function, since, inspect.signature(function, eval_str=True)))
            entries.sort(key=lambda entry: -entry.since)
        return function

    return register


def grouped(function: Callable[..., T]) -> Callable[..., T]:
    """Let a dataclass stand for attributes that several operators share, one for each field."""
    signature = inspect.signature(function)
    group = next(
        x
        for x in signature.parameters.values()
        if x.kind is x.KEYWORD_ONLY
        and dataclasses.is_dataclass(x.annotation)
        and x.annotation is not Context
    )
    fields = inspect.signature(group.annotation).parameters

    @functools.wraps(function)
    def gathering(*inputs: Any, **attributes: Any) -> T:
        own = {name: attributes.pop(name) for name in fields if name in attributes}
        return function(*inputs, **attributes, **{group.name: group.annotation(**own)})

    parameters = [x for x in signature.parameters.values() if x is not group]
    parameters += [x.replace(kind=x.KEYWORD_ONLY) for x in fields.values()]
    gathering.__dict__["__signature__"] = signature.replace(parameters=parameters)
    return gathering


Custom = Mapping[tuple[str, str], Entry]


def custom_operators(functions: Mapping[str, Callable[..., Any]]) -> Custom:
    """A caller's own functions, by names of the form `domain::Operator` or `Operator`."""
    entries = {}
    for name, function in functions.items():
        if not isinstance(name, str) or not callable(function):
            raise InputError(f"operators maps names to functions, not {name!r} to {function!r}")
        try:
            signature = inspect.signature(function, eval_str=True)
        except NameError:  # an annotation that only a type checker can resolve
            signature = inspect.signature(function)
        domain, _, op_type = name.rpartition("::")
        entries["" if domain == "ai.onnx" else domain, op_type] = Entry(function, 0, signature)
    return entries


def choose(name: str, choice: K, options: Mapping[K, T]) -> T:
    """The meaning of an attribute that has a few allowed values."""
    if choice not in options:
        raise UnsupportedError(f"its {name} is {choice!r}, which is none of {list(options)}")
    return options[choice]


def entry_of(key: tuple[str, str], opset: int) -> Entry | None:
    return next((entry for entry in OPERATORS.get(key, []) if entry.since <= opset), None)
