"""Matrix products."""

from anygpu import ops
from anygpu.ir.graph import Value
from anygpu.onnx.registry import operator
from anygpu.ops.indexing import rows_at
from anygpu.ops.matrix import swap_last


def transposed(x: Value, swap: int) -> Value:
    return swap_last(x) if swap and x.rank > 1 else x


@operator("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return a @ b


@operator("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    return ops.gemm(transposed(a, transA), transposed(b, transB), c, alpha=alpha, beta=beta)


@operator("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    return ops.einsum(equation, *operands)


@operator("GroupedMatMul")
def grouped_matmul(
    x: Value, weights: Value, groups: Value, bias: Value | None = None, *, transB: int = 0
) -> Value:
    y = ops.squeeze(x[:, None, None] @ rows_at(transposed(weights, transB), groups), 2)
    return y if bias is None else y + rows_at(bias, groups)


@operator("Det")
def determinant(x: Value) -> Value:
    return ops.determinant(x)
