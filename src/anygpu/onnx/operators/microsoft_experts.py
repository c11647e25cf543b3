"""MoE and QMoE, of the domain com.microsoft."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from anygpu import ops
from anygpu.errors import ModelError
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.onnx.operators.microsoft import MICROSOFT, refuse
from anygpu.onnx.operators.microsoft_blocks import dequantize_blocks
from anygpu.onnx.registry import choose, grouped, operator
from anygpu.ops.experts import mixture
from anygpu.ops.indexing import take, take_along
from anygpu.ops.matrix import indexed_matmul, swap_last
from anygpu.ops.sorting import sort_order

_JITTER = 0.01  # of the sparse mixer

Projection = tuple[Value | None, Value | None]  # weights (experts, outputs, inputs), and a bias


@dataclass(frozen=True)
class Experts:
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    activation_type: str = "relu"
    k: int = 1
    normalize_routing_weights: int = 0
    swiglu_fusion: int = 0
    swiglu_limit: float = math.inf
    swiglu_limit_after_activation: int = 0
    use_sparse_mixer: int = 0

    def _swiglu(self, gate: Value, up: Value) -> Value:
        limit, silu = self.swiglu_limit, functools.partial(ops.silu, alpha=self.activation_alpha)
        if limit == math.inf:
            return silu(gate) * (up + self.activation_beta)
        is_late = self.swiglu_limit_after_activation
        gate = ops.minimum(silu(gate), limit) if is_late else silu(ops.minimum(gate, limit))
        return gate * (ops.clip(up, -limit, limit) + self.activation_beta)

    def _activated(self, y: Value, up: Value | None) -> Value:
        gelu = functools.partial(ops.gelu, approximate=True)
        if self.activation_type in ("swiglu", "geglu"):
            if up is None and choose("swiglu_fusion", self.swiglu_fusion, {0: 0, 1: 0, 2: 1}):
                y, up = ops.split(y, [y.shape[-1] // 2] * 2, -1)
            elif up is None:
                y, up = y[..., 0::2], y[..., 1::2]
            return gelu(y) * up if self.activation_type == "geglu" else self._swiglu(y, up)
        functions: dict[str, Callable[[Value], Value]] = {
            "relu": ops.relu,
            "relu2": lambda x: ops.relu(x) * x,
            "gelu": gelu,
            "silu": ops.silu,
            "identity": lambda x: x,
        }
        y = choose("activation_type", self.activation_type, functions)(y)
        return y if up is None else y * up

    def _sparse_weights(self, scores: Value, choices: Value) -> Value:
        """Each choice competes only with the later ones whose scores are close to its own."""
        best, others = take_along(scores, choices, 1)[..., None], scores[:, None]
        is_first = ops.equal(ops.iota(scores.graph, scores.shape[1]), choices[:, :1, None])
        is_taken = is_first & ops.equal(ops.iota(scores.graph, 2), 1)[:, None]
        is_far = best - others > 2 * _JITTER * ops.maximum(ops.absolute(others), best)
        return 1 / ops.reduce_sum(ops.where(is_taken | is_far, 0, ops.exp(others - best)), -1)

    def _route(self, scores: Value, given: Value | None) -> tuple[Value, Value]:
        choices = ops.narrow(sort_order(scores, descending=True), 1, 0, self.k)
        if self.use_sparse_mixer:
            if self.k != 2:
                raise ModelError("the sparse mixer needs a k of 2")
            return choices, self._sparse_weights(scores, choices)
        if given is None and self.normalize_routing_weights:
            return choices, ops.softmax(take_along(scores, choices, 1))
        weights = take_along(ops.softmax(scores) if given is None else given, choices, 1)
        total = ops.reduce_sum(weights, 1, keepdims=True)
        return choices, weights / total if self.normalize_routing_weights else weights

    def run(
        self, x: Value, scores: Value, layers: Sequence[Projection], given: Value | None = None
    ) -> Value:
        rows = ops.reshape(x, (sizes.product(x.shape[:-1]), x.shape[-1]))
        count = x.graph.guards.fix(scores.shape[-1])
        if not 1 <= self.k <= count:
            raise ModelError(f"its k is {self.k}, and it has {count} experts")
        for weights in (weights for weights, _ in layers if weights is not None):
            x.graph.guards.require_equal(weights.shape[0], count, "its experts differ in number")

        def wide(table: Value) -> Value:
            return ops.cast(ops.reshape(table, (rows.shape[0], count)), dtypes.float32)

        def projected(y: Value, chosen: Value, layer: Projection) -> Value:
            weights, bias = layer
            assert weights is not None
            y = indexed_matmul(y, swap_last(weights), chosen)
            return y if bias is None else y + take(bias, chosen, 0)[:, None]

        def expert(y: Value, chosen: Value) -> Value:
            first, second, third = layers
            up = None if third[0] is None else projected(y, chosen, third)
            return projected(self._activated(projected(y, chosen, first), up), chosen, second)

        routing = self._route(wide(scores), None if given is None else wide(given))
        return ops.reshape(mixture(rows, *routing, count, expert), x.shape)


@operator("MoE", domain=MICROSOFT)
@grouped
def experts(
    x: Value,
    scores: Value,
    w1: Value,
    b1: Value | None,
    w2: Value,
    b2: Value | None = None,
    w3: Value | None = None,
    b3: Value | None = None,
    *,
    how: Experts,
) -> Value:
    return how.run(x, scores, [(w1, b1), (w2, b2), (w3, b3)])


def _dequantised(
    codes: Value | None, scales: Value | None, zeros: Value | None, bits: int, dtype: dtypes.DType
) -> Value | None:
    if codes is None:
        return None
    if scales is None or codes.dtype != dtypes.uint8 or codes.rank != 3:
        raise ModelError("an expert's weights are uint8 on three axes, and need scales")
    fix, scales = codes.graph.guards.fix, ops.cast(scales, dtype)
    if scales.rank == 2:  # a block is a whole row, and the rows' zero points are packed together
        scales = scales[..., None]
        if zeros is not None:
            zeros = ops.narrow(ops.unpack_bits(zeros, bits), 1, 0, codes.shape[1])
            zeros = ops.cast(zeros, dtype)[..., None]
    block = fix(codes.shape[2]) * 8 // bits // fix(scales.shape[2])
    return dequantize_blocks(codes, scales, zeros, bits, block)


@operator("QMoE", domain=MICROSOFT)
@grouped
def quantised_experts(
    x: Value,
    scores: Value,
    w1: Value,
    s1: Value | None,
    b1: Value | None,
    w2: Value,
    s2: Value | None = None,
    b2: Value | None = None,
    w3: Value | None = None,
    s3: Value | None = None,
    b3: Value | None = None,
    z1: Value | None = None,
    z2: Value | None = None,
    z3: Value | None = None,
    mixing: Value | None = None,
    *,
    how: Experts,
    accuracy_level: int = 0,  # the least that is allowed
    block_size: int = 0,  # which the scales' shape says too
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
) -> Value:
    refuse(weights_prepacked=weights_prepacked > 0, quant_type=quant_type != "int")
    widths = fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits
    parts = zip((w1, w2, w3), (s1, s2, s3), (z1, z2, z3), widths, strict=True)
    weights = [_dequantised(w, s, z, n or expert_weight_bits, x.dtype) for w, s, z, n in parts]
    if mixing is None:  # ONNX Runtime's CPU provider then normalises, whatever the node says
        how = replace(how, normalize_routing_weights=1)
    return how.run(x, scores, list(zip(weights, (b1, b2, b3), strict=True)), mixing)
