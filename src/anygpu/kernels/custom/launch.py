"""Launches a custom kernel, between the copies that give it dense tensors of its own types."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from anygpu.backends.base import PARAMETER_BYTES, Feature, Shader
from anygpu.errors import InputError, UnsupportedError
from anygpu.ir import sizes
from anygpu.ir.graph import Kind, Value, walk
from anygpu.ir.sizes import Expr, Index, Size
from anygpu.kernels.codegen.builder import template, wrapped
from anygpu.kernels.custom.call import CUSTOM, LEFT_BEHIND, Call, call_of, output
from anygpu.kernels.problem import PACK, STATUS, Assertion, Launch, Order, Problem, Slot, Stored
from anygpu.kernels.registry import Candidate, implementations, kernel
from anygpu.ops import creation, views


def _scalar(kind: str, number: float | Size) -> tuple[str, Size]:
    """The function that turns a word into the parameter, and that word."""
    if isinstance(number, Expr):
        return kind, number
    if kind == "float":
        with np.errstate(over="ignore"):
            return "asfloat", int(np.float32(number).view(np.int32))
    return kind, wrapped(int(number))


def _launch(problem: Problem, node: Value, tensors: Sequence[Stored]) -> Launch:
    """`tensors` are in the order in which the source declares its buffers."""
    call: Call = node.attrs["call"]
    source, capabilities = call.source, problem.capabilities
    words: list[Size | Assertion] = []

    def word(content: Size | Assertion) -> str:
        words.append(content)
        return f"anygpu_parameters.word{len(words) - 1}"

    name = f"the kernel {call.name!r}"
    slots, getters = [Slot(STATUS, False)], []
    for i, (buffer, tensor) in enumerate(zip(source.buffers, tensors, strict=True)):
        length = sizes.product(tensor.shape) * tensor.dtype.itemsize
        if not problem.guards.at_most(1, length):  # a bad access goes to the first element
            tensor = Stored.dense(buffer.dtype, (buffer.width,))
        slots.append(Slot(tensor, buffer.written))
        count = word(sizes.ceil_divide(length, buffer.dtype.itemsize * buffer.width))
        fault = f": {name} uses an index that is out of range for {buffer.name!r}"
        check = word(Assertion(node, fault))
        kind = f"Checked{'RW' * buffer.written}StructuredBuffer"
        made = f"ANYGPU_BUFFER({kind}, {buffer.type}, slot{i}, {count}, {check})"
        getters.append(f"{kind}<{buffer.type}> anygpu_buffer_{i}() {{ return {made}; }}")
    for i, kind in enumerate(source.parameters.values()):
        convert, content = _scalar(kind, node.attrs["parameters"][i])
        getters.append(f"{kind} anygpu_scalar_{i}() {{ return {convert}({word(content)}); }}")
    if 8 * len(slots) + 4 * len(words) > PARAMETER_BYTES:
        raise UnsupportedError(f"{name} has too many buffers and parameters")

    declared = ["uint, status", *(f"{x.type}, slot{i}" for i, x in enumerate(source.buffers))]
    lines = [
        f"#define ANYGPU_DEVICE_ADDRESSES {int(Feature.DEVICE_ADDRESSES in capabilities.features)}",
        template("codegen/targets.slang"),
        template("custom/buffers.slang"),
        '#line 1 "generated"',
        "struct AnygpuParameters {",
        *(f"    ANYGPU_PARAMETER({slot});" for slot in declared),
        *(f"    int word{i};" for i in range(len(words))),
        "};",
        "[[vk::binding(0)]] ConstantBuffer<AnygpuParameters> anygpu_parameters;",
        *(f"ANYGPU_BINDING({slot}, {i})" for i, slot in enumerate(declared, 1)),
        "void anygpu_fail(uint check) { ANYGPU_KEEP_IEEE ANYGPU_STATUS = check; }",
        *getters,
        source.text,
    ]
    subgroup = capabilities.subgroup if Feature.SUBGROUPS in source.needs else 0
    shader = Shader("\n".join(lines), (), subgroup, custom=call.name)
    return Launch(shader, tuple(slots), tuple(words), call.groups)


class _Sequence:
    """The launches of one problem, and what they have stored so far."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.stored = dict(problem.stored)
        self.launches: list[Launch] = []

    def copy(self, value: Value, target: Stored, order: Order | None = None) -> Stored:
        attrs = {"order": tuple(range(value.rank)) if order is None else order, "output": None}
        root = dataclasses.replace(value, op=PACK, inputs=(value,), attrs=attrs)
        part = dataclasses.replace(
            self.problem, root=root, target=target, anchor=root, path=(), stored=self.stored
        )
        offers = (x.offer(part) for x in implementations(PACK) if not x.metacommand)
        self.launches += next(candidate for offer in offers for candidate in offer).build()
        return target

    def dense(self, value: Value) -> Stored:
        """Where `value` lies row by row in its own type. It is copied only if it has to be."""
        position = Index("position", value.size)
        base, index = value, sizes.unravel(position, value.shape)
        while base not in self.stored and base.op.index is not None:
            index = base.op.index(base, index)
            base = base.inputs[0]
        tensor = self.stored.get(base)
        whole = tensor and tensor.dtype == value.dtype and base.size == value.size
        if tensor and whole and tensor.position(index) == (0 if value.size == 1 else position):
            return tensor
        return self.copy(value, Stored.dense(value.dtype, value.shape))

    def run(self, node: Value, first: Stored) -> None:
        call: Call = node.attrs["call"]
        if reason := call.obstacle(self.problem.capabilities):
            raise UnsupportedError(reason)
        results = (first, *call.results[1:])
        inputs, outputs = iter([self.dense(x) for x in node.inputs]), iter(results)
        for result in results if call.zeroed else ():
            self.copy(creation.full(node.graph, result.shape, 0, result.dtype), result)
        tensors = [next(outputs if buffer.written else inputs) for buffer in call.source.buffers]
        self.launches.append(_launch(self.problem, node, tensors))
        self.stored[node] = first

    def finish(self, anchor: Stored) -> list[Launch]:
        problem = self.problem
        if anchor is not problem.target:
            self.stored[problem.anchor] = anchor
            self.copy(problem.root, problem.target, problem.orders[problem.root])
        return self.launches


def _can_write_target(problem: Problem) -> bool:
    """Whether the target holds the anchor's elements as they are, row by row."""
    root = value = problem.root
    while value is not problem.anchor and value.op in (PACK, views.RESHAPE):
        value = value.inputs[0]
    target, dense = problem.target, Stored.dense(value.dtype, root.shape)
    index = tuple(Index(f"i{axis}") for axis in range(root.rank))
    return (
        value is problem.anchor
        and (target.dtype, target.shape) == (dense.dtype, dense.shape)
        and target.position(index) == dense.position(index)
    )


def launches(problem: Problem, result: Value) -> list[Launch]:
    """Solve a problem whose anchor equals `result`, which custom kernels make from its inputs."""
    sequence, operands = _Sequence(problem), set(problem.anchor.inputs)
    for value in walk([result], stop=operands.__contains__):
        if value in operands or value.op.kind is not Kind.KERNEL:
            continue
        if (call := call_of(value)) is None:
            raise InputError(
                f"a meta-command is made of custom kernels, views and element-wise operations, "
                f"but this one uses {value.op}"
            )
        node = output(value.inputs, call, 0, value.attrs["parameters"])
        if node not in sequence.stored:
            direct = node is result and _can_write_target(problem)
            sequence.run(node, problem.target if direct else call.results[0])
        sequence.stored.setdefault(value, call.results[value.attrs["number"]])
    return sequence.finish(sequence.stored.get(result) or sequence.dense(result))


@kernel(CUSTOM, epilogue=False)
def custom(problem: Problem) -> Iterator[Candidate]:
    yield Candidate(problem.anchor.attrs["call"].name, lambda: launches(problem, problem.anchor))


@kernel(LEFT_BEHIND)
def custom_output(problem: Problem) -> Iterator[Candidate]:
    call, number = problem.anchor.attrs["call"], problem.anchor.attrs["number"]
    yield Candidate(call.name, lambda: _Sequence(problem).finish(call.results[number]))
