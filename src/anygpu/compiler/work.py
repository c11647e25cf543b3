"""What a kernel has to do, whichever implementation does it: to profile, tune and pace it."""

import hashlib
from typing import NamedTuple

from anygpu import limits
from anygpu.backends.pacing import COST_OF_AN_ELEMENT
from anygpu.compiler.passes.fuse import Group
from anygpu.compiler.passes.precision import matrix_operands
from anygpu.errors import TooLarge
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Kind, Value
from anygpu.ir.guards import Guards, bucket
from anygpu.ir.interpret import describe
from anygpu.ir.sizes import Size
from anygpu.kernels.matrix.vector import MOST_ROWS
from anygpu.kernels.problem import PACK, Problem, base_of
from anygpu.ops import attend, convolution, matrix
from anygpu.ops.linear_attention import LINEAR_ATTENTION

_METACOMMAND_SPEED = 4


class Work(NamedTuple):
    operations: int  # a multiply and an add count as two
    traffic: int  # bytes, if each is read or written once
    operands: str  # the type that it multiplies as matrices, or float32


def _operations(value: Value) -> Size:
    if value.op in matrix.MATMULS:
        return 2 * value.size * value.inputs[0].shape[-1]
    if value.op is convolution.CONV:
        return 2 * value.size * sizes.product(value.inputs[1].shape[1:])
    if value.op is attend.ATTENTION:
        q, k = value.inputs[:2]
        return 2 * (q.size + value.size) * k.shape[-2]
    if value.op is LINEAR_ATTENTION:
        return 7 * value.inputs[0].size * value.shape[-1]
    if value.op.kind is Kind.KERNEL:
        return value.inputs[0].size if value.inputs else value.size
    return value.size if value.op.kind is Kind.POINTWISE and value.op is not PACK else 0


def cost_of(group: Group, metacommand: bool) -> Size:
    """An estimate of its time, in operations of a portable kernel."""
    operations = sizes.total(map(_operations, group.members))
    if metacommand:
        operations //= _METACOMMAND_SPEED
    moved = group.root.size * (1 + len(group.reads))  # a gather takes little of a large table
    if group.anchor is not None:
        is_attention = group.anchor.op is attend.ATTENTION  # most of whose operands are numbers
        moved += sizes.total((base_of(x) if is_attention else x).size for x in group.anchor.inputs)
    return operations + moved * COST_OF_AN_ELEMENT


def check_operands(anchor: Value, guards: Guards) -> None:
    """A view takes no memory, so nothing else keeps a kernel from visiting one for hours."""
    for x in anchor.inputs:
        if (count := guards.example(x.size) or 0) > limits.MOST_ELEMENTS:
            raise TooLarge(
                f"{describe(anchor)}: an operand of {count:,} elements is too large: "
                f"the limit is {limits.MOST_ELEMENTS:,}"
            )


def work_of(group: Group, problem: Problem) -> Work:
    def count(size: Size) -> int:
        return problem.guards.example(size) or 0

    traffic = count(problem.root.size) * problem.target.dtype.itemsize
    for value, paths in group.reads.items():
        # A slice or a gather reads no more elements than it has.
        taken = (
            min(count(x.size) for x in (value, *(v for v, _ in path if v.op.kind is Kind.VIEW)))
            for path in paths
        )
        traffic += min(sum(taken), count(value.size)) * problem.stored[value].dtype.itemsize

    operands = dtypes.float32
    stored = problem.operand_type(*matrix_operands(problem.anchor))
    if problem.anchor.attrs.get("widen"):
        operands = dtypes.int8
    elif stored is not None and stored.name in ("float16", "bfloat16"):
        operands = stored
    return Work(sum(count(_operations(x)) for x in group.members), traffic, operands.name)


def signature(problem: Problem, metacommands: bool) -> str:
    """Equal for problems that are best solved alike, in any model and any process.

    It guards the sizes, so that a plan holds only where its signatures do.
    """

    def rough(size: Size) -> object:
        if isinstance(size, int):
            return size
        if problem.guards.at_most(size, MOST_ROWS):
            return "one" if problem.guards.at_most(size, 1) else "few"
        return bucket(problem.guards.roughly(size))

    def form(value: Value) -> tuple[object, ...]:
        shape = map(rough, value.shape)
        stored = problem.target if value is problem.root else problem.stored.get(value, value)
        return (stored.dtype.name, *shape, problem.orders[value])

    anchor = problem.anchor
    parts = [form(x) for x in (problem.root, anchor, *anchor.inputs)]
    loads = sorted(repr(form(x)) for x in problem.stored)
    described = repr((anchor.op.name, anchor.attrs.get("how"), parts, loads, metacommands))
    return hashlib.sha256(described.encode()).hexdigest()[:20]
