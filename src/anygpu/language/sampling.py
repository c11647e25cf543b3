"""Chooses each next token on the device, where the model's next step reads it."""

import hashlib
import math
import numbers
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from anygpu import ops
from anygpu.errors import InputError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array, DType
from anygpu.ir.graph import Value
from anygpu.language.folder import Defaults
from anygpu.onnx.conversion import Conversion
from anygpu.ops.nucleus import cutoff
from anygpu.ops.random import random_bits
from anygpu.ops.reductions import first_largest

_COLDEST = 1e-30  # below it, a gap would overflow


def checked(name: str, value: Any, low: float, high: float, kind: type = numbers.Real) -> Any:
    if not isinstance(value, kind) or isinstance(value, bool) or not low <= value <= high:  # type: ignore[operator]
        what = "an integer" if kind is numbers.Integral else "a number"
        bounds = f"of at least {low:g}" if high >= 2**31 else f"from {low:g} to {high:g}"
        raise InputError(f"{name} must be {what} {bounds}, not {value!r}")
    return value


class Method(NamedTuple):
    """Which steps are taken. Each such choice is compiled once, for any numbers."""

    penalises: bool
    draws: bool
    keeps_count: bool
    keeps_mass: bool


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float
    seed: int

    @classmethod
    def of(cls, given: Mapping[str, Any], defaults: Defaults) -> "Sampling":
        """A model that is greedy by default samples once a setting for that is given."""
        given = {name: x for name, x in given.items() if x is not None}

        def setting(name: str, absent: float, *bounds: Any) -> Any:
            default = getattr(defaults, name)
            return checked(name, given.get(name, absent if default is None else default), *bounds)

        draws = defaults.do_sample or not given.keys().isdisjoint(["temperature", "top_k", "top_p"])
        seed = given.get("seed", secrets.randbits(64))
        return cls(
            setting("temperature", 1, 0, 1e30) if draws else 0,
            setting("top_k", 0, 0, math.inf, numbers.Integral),
            setting("top_p", 1, 0, 1),
            setting("repetition_penalty", 1, 1e-6, 1e30),
            int(checked("seed", seed, 0, math.inf, numbers.Integral)),
        )

    @property
    def method(self) -> Method:
        draws = self.temperature > _COLDEST and self.top_k != 1 and self.top_p > 0
        cuts = draws and self.top_k > 0, draws and self.top_p < 1
        return Method(self.repetition_penalty != 1, draws, *cuts)

    def next(self) -> "Sampling":
        """For a further batch, whose rows must not repeat the draws of this one's."""
        return replace(self, seed=self.seed + 2**64)

    def as_array(self) -> Array:
        listed = self.temperature, min(self.top_k, 2**31), self.top_p, self.repetition_penalty
        return np.array(listed, np.float32)

    def key(self, step: int) -> Array:
        digest = hashlib.sha256(f"{self.seed:x} {step}".encode()).digest()
        return np.frombuffer(digest, "<u4", 2)


def _drawn(scores: Value, given: Mapping[str, Value], method: Method) -> Value:
    """Scores whose largest is a draw: each token's is its log-probability plus Gumbel noise."""
    temperature, top_k, top_p, _ = (given["numbers"][at] for at in range(4))
    gaps = (ops.reduce_max(scores, 1, keepdims=True) - scores) / temperature
    for is_wanted, amount, by_mass in (
        (method.keeps_count, top_k, False),
        (method.keeps_mass, top_p, True),
    ):
        if is_wanted:
            gaps = ops.where(gaps < cutoff(gaps, amount, by_mass=by_mass), gaps, math.inf)
    # All 32 bits count near 0, where the noise is large enough to lift an unlikely token.
    uniform = (
        ops.cast(random_bits(given["key"], scores.shape)[0], dtypes.float32) + 0.5
    ) * 2.0**-32
    return -gaps - ops.log(-ops.log1p(-ops.minimum(uniform, 1 - 2.0**-24)))


def sampler(method: Method, dtype: DType) -> Conversion:
    """Gives each row's token twice: to stay on the device, and for the host.

    A row whose entry in `forced` is not negative is still in its prompt, and takes that token.
    """

    def choose(given: Mapping[str, Value]) -> list[Value]:
        scores = ops.cast(given["logits"], dtypes.float32)
        if method.penalises:
            penalty = given["numbers"][3]
            penalised = ops.where(scores < 0, scores * penalty, scores / penalty)
            scores = ops.where(given["seen"], penalised, scores)
        best = first_largest(_drawn(scores, given, method) if method.draws else scores, 1)
        tokens = ops.where(given["forced"] < 0, best, given["forced"])[:, None]
        results = [ops.cast(tokens, dtype), tokens[:, 0]]
        if method.penalises:
            results.append(given["seen"] | ops.equal(ops.iota(best.graph, scores.shape[1]), tokens))
        return results

    seen = ["seen"] * method.penalises
    inputs = ["logits", "forced", "numbers", *["key"] * method.draws, *seen]
    return Conversion("Sampling", f"{method} {dtype}", choose, inputs, ["next", "tokens", *seen])
