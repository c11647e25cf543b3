"""What a decoder has computed for the tokens so far, which later prompts can start from."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from anygpu import activity
from anygpu.errors import OutOfMemoryError
from anygpu.ir.dtypes import Array
from anygpu.language.decoder import Decoder
from anygpu.runtime.memory.tensor import Tensor, as_array
from anygpu.runtime.program import Mismatch
from anygpu.session.caches import Cache, duplicates
from anygpu.session.interpreter import Interpreter
from anygpu.session.queued import Queued
from anygpu.session.report import Log
from anygpu.session.runner import Runner
from anygpu.session.state import BoundValues, can_bind

# Tokens of all rows that one run reads. It bounds the memory of a prompt's activations.
PIECE = 1024


class _Held(NamedTuple):
    """It is replaced as a whole, so Ctrl-C can come at any moment."""

    values: Callable[[], Mapping[str, Any]]
    length: int | None  # of the tokens in it. None while that is uncertain
    bound: BoundValues | None = None


def common_length(a: Array, b: Array) -> int:
    """Of two tables of tokens, with a row for each sequence."""
    length = min(a.shape[1], b.shape[1]) if len(a) == len(b) else 0
    differs = (a[: len(b), :length] != b[: len(a), :length]).any(0)
    return int(differs.argmax()) if differs.any() else length


class KeyValueCache:
    """`tokens` are those that it is known to hold. Steps in flight may have added more."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._runner = decoder, decoder.session._supervisor.runner()
        self.logits = decoder.logits
        self.tokens, self._held = np.empty((0, 0), decoder.dtype), _Held(dict, None)
        self._checkpoint: tuple[int, Mapping[str, Any]] = 0, {}  # the states after so many tokens

    @property
    def interpreter(self) -> Interpreter:
        return self._runner.interpreter or self._runner.cpu

    def log(self, queued: Queued | None = None) -> Log:
        return Log(self._runner.where, {self._decoder.logits: None}, queued=queued)

    def _cut(self, name: str, value: Any, length: int) -> Any:
        if (axis := self._decoder.carried[name].axis) is None or value.shape[axis] == length:
            return value
        if isinstance(value, Cache):
            return Cache(value.whole, value.growth, length)
        return as_array(value).take(range(length), axis)

    def _rewind(self, runner: Runner, tokens: Array) -> None:
        """To as long a start of `tokens` as it can serve. The last must run, for its logits."""
        held, (saved, states) = self._held, self._checkpoint
        is_alike = runner is self._runner and len(tokens) == len(self.tokens)
        length = common_length(self.tokens, tokens[:, :-1]) if is_alike else 0
        values = dict(held.values()) if is_alike else {}
        if self._decoder.is_recurrent and held.length != length:
            length, values = (saved, values | dict(states)) if saved <= length else (0, values)
        for name, carried in () if length else self._decoder.carried.items():
            if not isinstance(values.get(name), Cache):  # whose memory serves again
                values[name] = carried.first(len(tokens))
        if length < saved:
            self._checkpoint = 0, {}
        values = {name: self._cut(name, x, length) for name, x in values.items()}
        self.tokens = tokens[:, :length]
        self._held, self._runner = _Held(values.copy, length), runner

    def _save_states(self) -> None:
        carried, values = self._decoder.carried, self._held.values()
        states = {name: x for name, x in values.items() if carried[name].axis is None}
        tensors = {name: x for name, x in states.items() if isinstance(x, Tensor)}
        self._checkpoint = self.tokens.shape[1], states | duplicates(self._runner.device, tensors)

    def read(self, tokens: Array, lasting: int) -> Any:
        """The logits that follow a prompt. Later ones are likely to share its first `lasting`."""
        self._rewind(self._decoder.session._supervisor.runner(), tokens)
        (rows, count), logits = tokens.shape, None
        lasting = min(lasting, count - 1) if self._decoder.is_recurrent else 0
        while (start := self.tokens.shape[1]) < count:
            activity.check()
            end = min(start + max(PIECE // rows, 1), lasting if start < lasting else count)
            logits = self._run(np.ascontiguousarray(tokens[:, start:end]), coming=count - end)
            self.tokens = tokens[:, :end]
            if end == lasting:
                self._save_states()
        return logits

    def _run(self, tokens: Any, coming: int) -> Any:
        decoder, (values, length, _), log = self._decoder, self._held, self.log()
        assert length is not None
        given, log.coming = decoder.inputs(tokens, length), coming
        outputs = self.interpreter.run(decoder.job(data := given | dict(values().items())), log)
        after = {source: outputs[name] for name, source in decoder.sources.items()}
        held = _Held(after.copy, length + tokens.shape[1])
        if (
            not coming
            and log.stage is not None
            and can_bind(log.stage, data, after, [decoder.logits])
        ):
            with contextlib.suppress(OutOfMemoryError):  # it only makes the next step quicker
                others = [
                    key for key in log.stage.stage.outputs.values() if key not in decoder.sources
                ]
                bound = BoundValues(self._runner, log.stage, after, given, others)
                held = held._replace(values=bound.values, bound=bound)
        self._held = held
        decoder.session._note(log)
        return outputs[decoder.logits]

    def step(self, tokens: Any, queued: Queued) -> Any:
        """The logits that follow one more token a row. It need not wait for them."""
        values, length, bound = held = self._held
        assert length is not None
        if bound is not None:
            self._held = held._replace(length=None)
            with contextlib.suppress(Mismatch):
                outputs = bound.run(self._decoder.inputs(tokens, length), log := self.log(queued))
                self._held = _Held(values, length + 1, bound)
                self._decoder.session._note(log)
                return outputs[self._decoder.logits]
            self._held = held
        return self._run(tokens, coming=0)
