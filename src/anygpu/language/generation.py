"""Generates tokens. Each step is submitted before the last one's tokens are read.

Prompts of several lengths advance in step: the shorter ones generate while the longer ones are
still being fed. So no row is padded, which some models' caches and all states would not allow.
"""

import functools
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from anygpu import activity
from anygpu.errors import DeviceLostError
from anygpu.ir.dtypes import Array, DType
from anygpu.language.cache import KeyValueCache
from anygpu.language.sampling import Method, Sampling, sampler
from anygpu.onnx.conversion import Conversion
from anygpu.runtime.fence import Overflow
from anygpu.runtime.plans import Stale
from anygpu.session.queued import Queued, Widened, arrived

_UNKNOWN = -1


@functools.cache
def _sampler(method: Method, dtype: DType) -> Conversion:
    return sampler(method, dtype)


class _Step(NamedTuple):
    queued: Queued
    results: dict[str, Any]  # of the sampler


class Generation:
    """Iterating gives a token for each prompt, up to `end` tokens in all for each.

    The first are those that follow the shortest prompt, so a longer one's are its own at first.
    """

    def __init__(
        self,
        cache: KeyValueCache,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        end: int,
        lasting: int,
    ) -> None:
        self._cache, self._sampling, self._end, self._lasting = cache, sampling, end, lasting
        self.start = self._length = min(map(len, prompts))
        self._tokens = np.full(
            (len(prompts), max(map(len, prompts)) + 1), _UNKNOWN, cache.tokens.dtype
        )
        for row, prompt in zip(self._tokens, prompts, strict=True):
            row[: len(prompt)] = prompt
        self._sampler = _sampler(sampling.method, cache.tokens.dtype)
        self._numbers = sampling.as_array()

    def _queue(self) -> Queued:
        kept = (key for name, key in self._sampler.results.items() if name != "tokens")
        return Queued({self._cache.logits, *kept})

    def _sample(self, logits: Any, seen: Any, position: int, queued: Queued) -> _Step:
        if position == self._tokens.shape[1]:
            self._tokens = np.hstack([self._tokens, np.full_like(self._tokens, _UNKNOWN)])
        given = {"logits": logits, "seen": seen, "numbers": self._numbers}
        given["forced"] = self._tokens[:, position].astype(np.int32)
        if "key" in self._sampler.inputs:
            given["key"] = self._sampling.key(position)
        data = {key: given[name] for name, key in self._sampler.inputs.items()}
        results = self._cache.interpreter.convert(self._sampler, data, self._cache.log(queued))
        return _Step(queued, {name: results[key] for name, key in self._sampler.results.items()})

    def _first_step(self) -> _Step:
        tokens, seen = self._tokens[:, : self._length], None
        logits = self._cache.read(tokens, self._lasting)
        if "seen" in self._sampler.inputs:
            np.put_along_axis(seen := np.zeros(logits.shape, bool), tokens, True, 1)
        return self._sample(logits, seen, self._length, self._queue())

    def _from(self, step: _Step) -> Iterator[Array]:
        while True:
            activity.check()
            position, following = self._length, None
            if position + 1 < self._end:
                logits = self._cache.step(step.results["next"], queued := self._queue())
                following = self._sample(logits, step.results.get("seen"), position + 1, queued)
            step.queued.wait()
            self._tokens[:, position] = tokens = arrived(step.results["tokens"])
            self._cache.tokens, self._length = self._tokens[:, :position], position + 1
            yield tokens
            if following is None:
                return
            step = following

    def __iter__(self) -> Generator[Array, None, None]:
        """After a step has failed, the tokens so far are read as a prompt, whose runs repeat."""
        failed_at = None
        while self._length < self._end:
            step = self._first_step()
            try:
                yield from self._from(step)
            except (Widened, Overflow, Stale, DeviceLostError):
                if failed_at == self._length:
                    raise
                failed_at = self._length
