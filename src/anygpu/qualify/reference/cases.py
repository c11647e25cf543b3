"""Makes up inputs that are varied enough to expose a wrong result, and valid for the model."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir

from anygpu.ir.dtypes import Array
from anygpu.qualify.isolation import Failure
from anygpu.qualify.reference.matching import Tolerance, Values, is_float
from anygpu.qualify.reference.oracles import Oracles
from anygpu.qualify.reference.subject import Subject

_PASSING = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
_PATCH = 16  # pixels
_FEW = 4  # so few integers are more likely sizes or settings than data
_SMALL_INTEGERS = 10
_DISTINCT = 10  # tolerances by which two cases' outputs should differ


@dataclass(frozen=True)
class _InputRange:
    low: float
    high: float
    integers: bool  # whether those that index no table vary too


_RANGES = [_InputRange(0, 1, True), _InputRange(-2, 2, True)]
_CAUTIOUS = [_InputRange(0, 1, False), _InputRange(-2, 2, False)]
_WIDE = [_InputRange(-20, 20, False), _InputRange(0, 255, False)]


@dataclass(frozen=True)
class Case:
    feeds: Values
    expected: Values | None  # None if no reference can run the model


def _table_rows(value: onnx_ir.Value) -> int | None:
    """The length of the shortest table that the value indexes."""
    found: list[Any] = []
    for node, place in value.uses():
        table = node.inputs[0]
        if node.op_type in ("Gather", "GatherBlockQuantized") and place == 1 and table:
            axis = node.attributes.get_int("axis", 0)
            found += [table.shape[axis]] if table.shape else []
        elif node.op_type.endswith("EmbedLayerNormalization") and place < 2:
            table = node.inputs[place + 2]
            found += [table.shape[0]] if table and table.shape else []
        elif node.op_type in _PASSING and place == 0:
            found.append(_table_rows(node.outputs[0]))
    return min((x for x in found if isinstance(x, int) and x > 0), default=None)


def with_settings(subject: Subject, plain: Values, made_up: Collection[str]) -> Values:
    """An integer that the model tests for a constant, such as a sampling rate, gets that."""
    feeds = dict(plain)
    for value in subject.model.ir.graph.inputs:
        name = value.name or ""
        if name not in made_up or plain[name].size != 1 or plain[name].dtype.kind not in "iu":
            continue
        operands = (x for node in value.consumers() if node.op_type == "Equal" for x in node.inputs)
        for constant in map(onnx_ir.convenience.get_const_tensor, filter(None, operands)):
            if constant is not None and constant.size == 1:
                feeds[name] = np.full_like(plain[name], constant.numpy().item())
    return feeds


def _words(subject: Subject) -> list[str]:
    lists = (x for node in subject.all_nodes for x in node.attributes.values())
    known = [word for x in lists if x.type is onnx_ir.AttributeType.STRINGS for word in x.value]
    return [*(word for word in known if isinstance(word, str)), "other"]


def _floats(shape: tuple[int, ...], generator: np.random.Generator) -> Array:
    """Noise on patches, since pooling turns all plain noise into the same grey."""
    noise = generator.random(shape)
    if len(shape) < 3:
        return np.asarray(noise)
    steps = [_PATCH if axis and size >= 2 * _PATCH else 1 for axis, size in enumerate(shape)]
    places = [np.arange(size) // step for size, step in zip(shape, steps, strict=True)]
    patches = generator.random([size // step + 1 for size, step in zip(shape, steps, strict=True)])
    return np.asarray(0.3 * noise + 0.7 * patches[np.ix_(*places)])


def _draw(
    subject: Subject, name: str, plain: Array, bounds: _InputRange, generator: np.random.Generator
) -> Any:
    shape, signed = plain.shape, bounds.low < 0
    if plain.dtype.kind == "O":
        return generator.choice(_words(subject), shape)
    if "mask" in name.lower() and plain.ndim == 2:
        kept = shape[-1] - shape[-1] // 4 * signed
        return np.broadcast_to(np.arange(shape[-1]) < kept, shape)
    if is_float(plain):
        return bounds.low + (bounds.high - bounds.low) * _floats(shape, generator)
    if rows := _table_rows(next(x for x in subject.model.ir.graph.inputs if x.name == name)):
        return generator.integers(0, rows, shape)
    if plain.dtype.kind in "iu" and plain.itemsize == 1:
        return 256 * _floats(shape, generator) + np.iinfo(plain.dtype).min
    if not bounds.integers:
        return plain
    if plain.dtype.kind == "b":
        return generator.random(shape) < 0.5 if plain.size > 1 else np.full(shape, not signed)
    return generator.integers(1, _SMALL_INTEGERS, shape) if plain.size > _FEW else plain


def _is_finite(value: Any) -> bool:
    return not is_float(value) or bool(np.isfinite(value.astype(np.float64)).all())


def _differ(cases: list[Case], tolerance: Tolerance) -> bool:
    first, *others = [case.expected or {} for case in cases] or [{}]
    matches = (match for other in others for match in tolerance.compare_all(other, first).values())
    return any(not match.good and match.error > _DISTINCT * tolerance.limit for match in matches)


def make_cases(
    subject: Subject,
    plain: Values,
    made_up: Collection[str],
    oracles: Oracles,
    tolerance: Tolerance,
) -> tuple[list[Case], list[str]]:
    """The cases, of which the first is timed, and notes on them. They are the same everywhere."""
    if oracles.primary is None:
        return [Case(plain, None)], []
    if not made_up:
        return [Case(plain, oracles.run(plain))], []

    cases: list[Case] = []
    with_nans: list[Case] = []
    for seed, bounds in enumerate([*_RANGES, *_CAUTIOUS, *([] if tolerance.half else _WIDE)]):
        generator = np.random.default_rng(seed)
        feeds = {
            name: np.array(_draw(subject, name, x, bounds, generator)).astype(x.dtype, order="C")
            if name in made_up
            else x
            for name, x in plain.items()
        }
        try:
            expected = oracles.run(feeds)
        except Failure:
            continue
        (cases if all(map(_is_finite, expected.values())) else with_nans).append(
            Case(feeds, expected)
        )
        if _differ(cases, tolerance):
            return cases, []
    cases = cases or with_nans or [Case(plain, oracles.run(plain))]
    if _differ(cases, tolerance):
        return cases, []
    return cases, [
        "the outputs hardly change with the made-up inputs, so a fault could go unseen: "
        "give real ones"
    ]
