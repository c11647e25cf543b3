"""`LanguageModel`, its replies and its chats."""

import contextlib
import itertools
import math
import numbers
import os
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, TypeAlias, TypedDict, Unpack

import numpy as np

from anygpu import activity
from anygpu.errors import InputError
from anygpu.language.cache import KeyValueCache, common_length
from anygpu.language.decoder import Decoder
from anygpu.language.folder import Folder
from anygpu.language.generation import Generation
from anygpu.language.sampling import Sampling, checked
from anygpu.language.text import Message, Tokenizer, Transcript
from anygpu.runtime.device.device import Device
from anygpu.runtime.plans import waiting_for_the_best
from anygpu.session.report import Report
from anygpu.session.session import Session, cancelled_by

Prompt: TypeAlias = str | Sequence[Message] | Sequence[int]

_MOST_ROWS = 32  # of a batch; more prompts take turns
_PREPARED = (3, 32)  # lengths of prompts


class Settings(TypedDict, total=False):
    """Those that are left out, or None, come from the model's files."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    cancel: threading.Event | None


@dataclass(frozen=True)
class Reply:
    """`tokens` are the new ones, without the token that ends a reply."""

    text: str
    tokens: list[int]
    finish_reason: Literal["stop", "length"]


class _Request(NamedTuple):
    sampling: Sampling
    most: int
    stops: Sequence[str]
    cancel: threading.Event


class _Row:
    def __init__(self, tokens: list[int], lasting: int, end: int, transcript: Transcript) -> None:
        """Later prompts are likely to share its first `lasting` tokens."""
        self.prompt, self.lasting, self.end, self.transcript = tokens, lasting, end, transcript
        self.reason: Literal["stop", "length"] | None = "length" if end == len(tokens) else None

    def take(self, position: int, token: int, ends: set[int]) -> str:
        """The text that the token at this position adds."""
        if self.reason is not None or position < len(self.prompt):
            return ""
        text = "" if token in ends else self.transcript.add(token)
        if token in ends or self.transcript.has_stopped:
            self.reason = "stop"
        elif position + 1 == self.end:
            self.reason = "length"
        return text + self.transcript.finish() if self.reason else text

    def reply(self) -> Reply:
        return Reply("".join(self.transcript.pieces), self.transcript.tokens, self.reason or "stop")


def _is_batch(prompt: Any) -> bool:
    is_list = isinstance(prompt, list | tuple | np.ndarray) and len(prompt) > 0
    return is_list and all(isinstance(x, str | list | tuple | np.ndarray) for x in prompt)


class LanguageModel:
    """Generates text with a decoder from onnxruntime-genai, Optimum or Transformers.js.

    `path` is its folder, one ONNX file there, or `hf://owner/repository[@revision][/folder]`. The
    other arguments are those of `Session`. Any number of threads may use it at once.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        device: str | Device = "auto",
        precision: str = "model",
        fallback: bool = True,
    ) -> None:
        self._folder = folder = Folder(path)
        self._tokenizer = Tokenizer(folder)
        self._decoder = Decoder(Session(folder.model, device, precision, fallback), folder)
        self._idle: list[KeyValueCache] = []  # the last call's, for a prompt that starts alike
        self.context_length: int = folder.context

    @property
    def device(self) -> Device:
        return self._decoder.session.device

    def report(self) -> Report:
        """What the model's last step did."""
        return self._decoder.session.report()

    def close(self) -> None:
        """Give the device's memory back. A chat keeps its cache for as long as it is referenced."""
        self._idle.clear()
        self._decoder.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(self, settings: Settings) -> _Request:
        if unknown := settings.keys() - Settings.__annotations__.keys():
            names = ", ".join(Settings.__annotations__)
            raise InputError(f"there is no setting {min(unknown)!r}; they are {names}")
        most, stop = settings.get("max_tokens"), settings.get("stop") or ()
        most = self.context_length if most is None else most
        stops = [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, Sequence) or not all(isinstance(x, str) and x for x in stops):
            raise InputError(f"stop is a text or a list of texts, none empty, not {stop!r}")
        cancel = settings.get("cancel") or threading.Event()
        cancelled_by(cancel)  # which checks it
        most = int(checked("max_tokens", most, 0, math.inf, numbers.Integral))
        return _Request(Sampling.of(settings, self._folder.defaults), most, [*stops], cancel)

    def _tokens(self, prompt: Any) -> tuple[list[int], int]:
        """Also gives how many of them the next turn's prompt will start with."""
        if isinstance(prompt, str):
            return (tokens := self._tokenizer.encode(prompt)), len(tokens)
        is_list = isinstance(prompt, list | tuple) or np.ndim(prompt) == 1
        if is_list and all(isinstance(x, numbers.Integral) for x in prompt):
            return [*map(int, prompt)], len(prompt)
        if not is_list or not all(isinstance(x, Mapping) for x in prompt):
            raise InputError("a prompt is a text, a list of messages or a list of tokens")
        tokens = self._tokenizer.encode_chat(prompt, for_reply=True)
        if not self._decoder.is_recurrent:
            return tokens, len(tokens)
        history = self._tokenizer.encode_chat(prompt, for_reply=False)
        return tokens, common_length(np.array([tokens]), np.array([history]))

    def _row(self, prompt: Any, request: _Request) -> _Row:
        (tokens, lasting), words = self._tokens(prompt), self._decoder.vocabulary or 2**31
        if not tokens:
            raise InputError("the prompt has no tokens")
        if len(tokens) >= self.context_length:
            raise InputError(
                f"the context is full: the prompt has {len(tokens):,} tokens, and the model takes "
                f"{self.context_length:,} with its reply"
            )
        if outside := [token for token in tokens if not 0 <= token < words]:
            raise InputError(f"the token {outside[0]} is not among the model's {words:,}")
        end = min(len(tokens) + request.most, self.context_length)
        return _Row(tokens, lasting, end, self._tokenizer.transcript(request.stops))

    def _advance(
        self, cache: KeyValueCache, rows: Sequence[_Row], request: _Request
    ) -> Generator[str, None, None]:
        """Gives the text of the first row."""
        prompts, end = [row.prompt for row in rows], max(row.end for row in rows)
        generation = Generation(cache, prompts, request.sampling, end, rows[0].lasting)
        steps = enumerate(generation, generation.start)
        while any(row.reason is None for row in rows):
            with activity.cancelled_by(request.cancel.is_set):  # not while the caller runs
                position, tokens = next(steps)
            pairs = zip(rows, tokens.tolist(), strict=True)
            text, *_ = [row.take(position, token, self._folder.ends) for row, token in pairs]
            if text:
                yield text

    def _on_any_cache(self, rows: Sequence[_Row], request: _Request) -> Iterator[str]:
        try:
            cache = self._idle.pop()
        except IndexError:
            cache = KeyValueCache(self._decoder)
        try:
            yield from self._advance(cache, rows, request)
        finally:
            self._idle[:] = [cache]

    def prepare(self, **settings: Unpack[Settings]) -> None:
        """Compile and upload now, so that the first reply with these settings is fast."""
        settings = {**settings, "max_tokens": 3, "stop": None}
        request, cache = self._request(settings), KeyValueCache(self._decoder)
        for length in (x for x in _PREPARED if x + request.most < self.context_length):
            steps = Generation(cache, [[length % 2] * length], request.sampling, length + 3, length)
            with activity.cancelled_by(request.cancel.is_set), waiting_for_the_best():
                list(steps)

    def generate(self, prompt: Prompt | Sequence[Prompt], **settings: Unpack[Settings]) -> Any:
        """A `Reply` to a text, to messages or to tokens. A list of such prompts gets a list.

        The settings are `max_tokens`, `temperature` (0 is greedy), `top_k`, `top_p`,
        `repetition_penalty`, `seed`, `stop` (texts that end the reply) and `cancel` (an event).
        """
        request = self._request(settings)
        rows = [self._row(x, request) for x in (prompt if _is_batch(prompt) else [prompt])]
        waiting = sorted((x for x in rows if x.reason is None), key=lambda row: len(row.prompt))
        while waiting:
            # A longer prompt is fed a token at a time, which is free only while others generate.
            count = sum(len(row.prompt) <= waiting[0].end for row in waiting[:_MOST_ROWS])
            for _ in self._on_any_cache(waiting[:count], request):
                pass
            waiting, request = waiting[count:], request._replace(sampling=request.sampling.next())
        return [row.reply() for row in rows] if _is_batch(prompt) else rows[0].reply()

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> Iterator[str]:
        """The text of `generate`, in pieces as it comes. To stop it, stop iterating."""
        request = self._request(settings)
        return self._on_any_cache([self._row(prompt, request)], request)

    def chat(self, system: str | None = None, **settings: Unpack[Settings]) -> "Chat":
        """A conversation with a cache of its own. The settings serve each of its turns."""
        self._request(settings)
        return Chat(self, system, settings)


class Chat:
    """`messages` is the conversation so far. It and `settings` may be edited between turns."""

    def __init__(self, model: LanguageModel, system: str | None, settings: Settings) -> None:
        self._model, self.settings, self._cache = model, settings, KeyValueCache(model._decoder)
        self._turn: Generator[str, None, None] | None = None
        self.messages: list[dict[str, Any]] = []
        if system is not None:
            self.messages.append(_message("system", system))

    def send(self, text: str, **settings: Unpack[Settings]) -> Iterator[str]:
        """Stream the reply. If it is interrupted, the chat keeps the text yielded so far."""
        if self._turn is not None:
            self._turn.close()
        request, question = self._model._request(self.settings | settings), _message("user", text)
        self._turn = self._answer(
            question, self._model._row([*self.messages, question], request), request
        )
        return self._turn

    def _answer(
        self, question: dict[str, Any], row: _Row, request: _Request
    ) -> Generator[str, None, None]:
        answer = _message("assistant", "")
        with contextlib.closing(self._model._advance(self._cache, [row], request)) as pieces:
            first = next(pieces, "")  # a turn that fails before it leaves no trace
            self.messages += question, answer
            for piece in itertools.chain([first] if first else [], pieces):
                answer["content"] += piece
                yield piece


def _message(role: str, text: str) -> dict[str, Any]:
    if not isinstance(text, str):
        raise InputError(f"a message is a text, not {type(text).__name__}")
    return {"role": role, "content": text}
