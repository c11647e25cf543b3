"""Multiplies and adds in registers, which no real kernel can outrun."""

from anygpu.backends.base import Capabilities, MatrixShape
from anygpu.ir.graph import Value
from anygpu.kernels.codegen.builder import template
from anygpu.kernels.custom.kernel import Kernel
from anygpu.kernels.matrix.cooperative import shape_macros

_THREADS = 256
_GROUPS_A_CORE = 8
_CHAINS = 8


def calculate(
    seed: Value, turns: int, device: Capabilities, shape: MatrixShape | None
) -> tuple[Value, int]:
    """A result that takes so many turns of matrix or float32 arithmetic, and its operations."""
    terms, each, library = 8, 1, ""
    macros: dict[str, object] = {}
    if shape is not None:
        terms, each = 1, shape.m * shape.n * shape.k // device.subgroup
        macros, library = shape_macros(shape), template("matrix/matrices.slang")
        # Not in the file, where it would make the float32 kernel need subgroups too.
        macros["LANE"] = "WaveGetLaneIndex()"
    macros |= {"THREADS": _THREADS, "CHAINS": _CHAINS, "TERMS": terms}
    defines = "".join(f"#define {name} {value}\n" for name, value in macros.items())

    groups = device.cores * _GROUPS_A_CORE
    (result,) = Kernel(defines + library + template("peak/peak.slang"))(
        seed,
        outputs=[((groups * _THREADS,), "float32")],
        groups=[groups],
        parameters={"turns": turns},
    )
    return result, 2 * each * terms * _CHAINS * turns * groups * _THREADS
