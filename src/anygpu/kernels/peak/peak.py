"""Multiplies and adds in registers, which no real kernel can outrun."""

from anygpu.backends.base import MatrixShape
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.kernels.codegen.builder import template
from anygpu.kernels.custom.kernel import Kernel
from anygpu.kernels.matrix.cooperative import shape_macros

_THREADS = 256
_CHAINS = 8
_TERMS = 8  # of float32; a product of matrices is one


def operations(shape: MatrixShape | None, subgroup: int) -> int:
    """Of one workgroup in one turn."""
    each = _TERMS if shape is None else shape.m * shape.n * shape.k // subgroup
    return 2 * each * _CHAINS * _THREADS


def calculate(seed: Value, groups: Size, turns: Size, shape: MatrixShape | None) -> Value:
    """A result that takes so many turns of matrix or float32 arithmetic."""
    macros: dict[str, object] = {"THREADS": _THREADS, "CHAINS": _CHAINS, "TERMS": _TERMS}
    library = ""
    if shape is not None:
        # LANE is not in the file, where it would make the float32 kernel need subgroups too.
        macros |= {**shape_macros(shape), "TERMS": 1, "LANE": "WaveGetLaneIndex()"}
        library = template("matrix/matrices.slang")
    defines = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    (result,) = Kernel(defines + library + template("peak/peak.slang"))(
        seed,
        outputs=[((groups * _THREADS,), "float32")],
        groups=[groups],
        parameters={"turns": turns},
    )
    return result
