"""Reports a finite value that a store would turn into float16's infinity."""

import numpy as np

from anygpu.ir import dtypes
from anygpu.ir.graph import CONSTANT, INPUT, Kind, Source, Value, walk
from anygpu.kernels.codegen.function import Function, Term
from anygpu.kernels.codegen.memory import report
from anygpu.kernels.problem import Assertion, Problem, base_of
from anygpu.ops import attend, convolution, elementwise, matrix, norms, views

FLOAT16_LARGEST = 65504.0
MEANT_AS_INFINITY = 1e30  # as a mask's lowest float32 is; formats.slang has it too

_FIRST, _END = (int(np.float32(x).view(np.uint32)) for x in (65520, MEANT_AS_INFINITY))
_LAYERS = (*matrix.MATMULS, convolution.CONV, attend.ATTENTION, norms.NORMALIZE)


def _is_average_of_halves(problem: Problem) -> bool:
    value = base_of(problem.root)
    return (
        value is problem.anchor
        and value.op is attend.ATTENTION
        and problem.is_half(value.inputs[2])
    )


def _may_mask(value: Value) -> bool:
    if value.op is CONSTANT:
        is_float = value.dtype in dtypes.FLOATS
        return is_float and not (np.abs(np.asarray(value.attrs["array"])) < FLOAT16_LARGEST).all()
    is_spread = value.op is views.BROADCAST and value.source is not Source.CONSTANTS
    return is_spread or value.op in (INPUT, elementwise.WHERE)


def has_plain_epilogue(problem: Problem) -> bool:
    """Whether nothing in it could be there to give infinities."""

    def is_operand(value: Value) -> bool:
        is_stored = problem.source(value) is not None and value.source is not Source.CONSTANTS
        return is_stored or value.op.kind is Kind.KERNEL

    return not any(map(_may_mask, walk([problem.root], stop=is_operand)))


def check_float16_range(function: Function, term: Term) -> None:
    builder, problem = function.builder, function.builder.problem
    if (term.raw and term.raw.dtype == dtypes.float16) or _is_average_of_halves(problem):
        return
    check = Assertion(problem.root, " gives values beyond float16's range", is_overflow=True)
    if problem.anchor.op in _LAYERS and has_plain_epilogue(problem):
        # One instruction an element, and one test a thread. A mask would hide the peak.
        function.emit(f"peak_stored = max(peak_stored, abs({term.code}));", term.varying)
        overflows = f"asuint(peak_stored) - {_FIRST}u < {_END - _FIRST}u"
        builder.define(LAST_STATEMENT=f"if ({overflows}) {report(function, check)}")
        return
    # In bits without the sign, counted from the limit's, so that infinities and NaN are out.
    least, beyond = function.let("uint", "~0u"), f"asuint({term.code}) * 2 - {2 * _FIRST}u"
    function.emit(f"{least.code} = min({least.code}, {beyond});", term.varying)
    function.after.append(f"if ({least.code} < {2 * (_END - _FIRST)}u) {report(function, check)}")
