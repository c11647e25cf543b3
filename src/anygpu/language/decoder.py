"""A decoder's ONNX file: what each of its inputs stands for, and how a step feeds them."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from anygpu import ops
from anygpu.errors import ModelError
from anygpu.images.jobs import Job
from anygpu.ir.dtypes import Array, DType
from anygpu.ir.graph import Value
from anygpu.language.folder import Folder
from anygpu.module.interface import TensorInfo
from anygpu.module.module import Key
from anygpu.onnx.conversion import Conversion
from anygpu.session.session import Session

TOKENS, LOGITS = "input_ids", "logits"
_PAST: Key = ("past length", 0)  # an empty array, whose last axis is that long


class Carried(NamedTuple):
    """A key-value cache, which grows along `axis`, or else a state of a fixed size."""

    dtype: DType
    shape: tuple[int | None, ...]  # None stands for the batch
    axis: int | None

    def first(self, batch: int) -> Array:
        return np.zeros([batch if size is None else size for size in self.shape], self.dtype)


def _positions(tokens: Value, past: Value, info: TensorInfo) -> Value:
    assert info.dtype is not None
    positions = ops.iota(tokens.graph, tokens.shape[1], info.dtype) + past.shape[1]
    shapes = {1: positions.shape, 3: (3, *tokens.shape)}  # the last has three streams
    return ops.broadcast_to(positions, shapes.get(len(info.shape or ()), tokens.shape))


def _mask(tokens: Value, past: Value, info: TensorInfo) -> Value:
    """No row is ever padded, so the compiler can turn all that follows from it into sizes."""
    batch, length = tokens.shape
    return ops.full(tokens.graph, (batch, past.shape[1] + length), 1, np.dtype(info.dtype))


_COMPUTED: dict[str, Callable[[Value, Value, TensorInfo], Value]] = {
    "attention_mask": _mask,
    "position_ids": _positions,
    "cache_position": _positions,
    "token_type_ids": lambda tokens, _, info: ops.cast(tokens * 0, np.dtype(info.dtype)),
}
# From the length of the past.
_FLAGS: dict[str, Callable[[int], int]] = {
    "use_cache_branch": bool,
    "num_logits_to_keep": lambda _: 1,
    "logits_to_keep": lambda _: 1,
}


def _computing(info: TensorInfo, past: str | None) -> Conversion:
    def compute(given: Mapping[str, Value]) -> list[Value]:
        return [_COMPUTED[info.name](given["tokens"], given["past"], info)]

    conversion = Conversion(info.name, f"{info}", compute, [], ["value"])
    conversion.inputs, conversion.target = {"tokens": TOKENS, "past": _PAST}, info.name
    conversion.dimensions[_PAST] = (0, past or "past")
    return conversion


def _last_logits() -> Conversion:
    """The compiler moves this slice back through the model, as far as other tokens allow."""

    def last(given: Mapping[str, Value]) -> list[Value]:
        return [given[LOGITS][:, -1] if given[LOGITS].rank == 3 else given[LOGITS]]

    conversion = Conversion("Last", "", last, [LOGITS], [LOGITS])
    conversion.source = LOGITS
    return conversion


class Decoder:
    def __init__(self, session: Session, folder: Folder) -> None:
        self.session, self._folder = session, folder
        inputs, outputs = ({x.name: x for x in each} for each in (session.inputs, session.outputs))
        if TOKENS not in inputs or LOGITS not in outputs:
            raise ModelError(f"{folder.model} is no decoder from {TOKENS} to {LOGITS}")
        self.dtype = np.dtype(inputs[TOKENS].dtype)
        words = (outputs[LOGITS].shape or [None])[-1]
        self.vocabulary = words if isinstance(words, int) else None

        sources = (
            (name, name.replace("present", past, 1))
            for name in outputs
            for past in ("past_key_values", "past")
        )
        self.sources = {name: source for name, source in sources if name != source in inputs}
        if not self.sources:
            raise ModelError(f"{folder.model} has no cache; export it with its past")
        self.carried = {name: self._carried(inputs[name]) for name in self.sources.values()}
        if unknown := inputs.keys() - {TOKENS, *self.carried, *_COMPUTED, *_FLAGS}:
            raise ModelError(f"{folder.model} has the input {min(unknown)!r}, which nothing gives")

        caches = ((inputs[k].shape or (), x.axis) for k, x in self.carried.items())
        past = next((f"{shape[axis]}" for shape, axis in caches if axis is not None), None)
        self._before = tuple(_computing(inputs[x], past) for x in _COMPUTED if x in inputs)
        self._flags, self._after = [inputs[x] for x in _FLAGS if x in inputs], _last_logits()
        self.logits = self._after.results[LOGITS]

    def _carried(self, info: TensorInfo) -> Carried:
        shape: list[int | None] = []
        layer, axis = re.search(r"\d+", info.name), None
        window = self._folder.windows.get(int(layer[0])) if layer else None
        for number, size in enumerate(info.shape or ()):
            if isinstance(size, int):
                shape.append(size)
            elif "batch" in f"{size}" or number == 0:
                shape.append(None)
            elif (
                number == len(info.shape or ()) - 1 and axis is not None and self._folder.head_size
            ):
                shape.append(self._folder.head_size)
            elif axis is None:
                shape.append(0)
                axis = number
        if info.dtype is None or info.shape is None or len(shape) != len(info.shape):
            raise ModelError(f"{self._folder.model} does not say what shape {info.name!r} has")
        if window is not None and axis is not None:
            shape[axis], axis = window, None
        return Carried(info.dtype, tuple(shape), axis)

    @functools.cached_property
    def is_recurrent(self) -> bool:
        """Whether it has a state, which cannot be cut back to an earlier token as a cache can."""
        return any(x.axis is None for x in self.carried.values())

    def inputs(self, tokens: Any, past: int) -> dict[Key, Any]:
        """All but those that are carried."""
        data: dict[Key, Any] = {TOKENS: tokens}
        if self._before:
            data[_PAST] = np.empty((0, past), np.int32)
        for info in self._flags:
            data[info.name] = np.full(
                [1] * len(info.shape or ()), _FLAGS[info.name](past), info.dtype
            )
        return data

    def job(self, data: dict[Key, Any]) -> Job:
        return Job(data, self.sources, self._before, (self._after,))
