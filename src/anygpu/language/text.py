"""Text to tokens and back, with a model's own tokenizer and chat template."""

import functools
import json
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec

from anygpu.errors import InputError, ModelError
from anygpu.language.folder import Folder

if TYPE_CHECKING:
    import jinja2

Message = Mapping[str, Any]


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _TemplateFile(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {message}")


def _as_json(value: Any, ensure_ascii: bool = False, **style: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **style)


def _compiled(source: str) -> "jinja2.Template":
    """With the settings and helpers that transformers gives templates."""
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """It marks the assistant's part, for training."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", Generation]
    )
    environment.filters["tojson"] = _as_json
    environment.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
    return environment.from_string(source)


class Tokenizer:
    def __init__(self, folder: Folder) -> None:
        try:
            import jinja2  # noqa: F401
            import tokenizers
        except ImportError as error:
            needs = f"a language model needs {error.name}"
            raise ModelError(f"{needs}, which the extra `language` brings") from None
        if (text := folder.text("tokenizer.json")) is None:
            raise ModelError(f"{folder.label} lacks tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # it has no type of its own
            raise ModelError(f"tokenizer.json of {folder.label} is not valid: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._new_stream, self._label = tokenizers.decoders.DecodeStream, folder.label

        settings: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            settings |= folder.json(name, dict[str, Any]) or {}
        named = ((k, x.get("content") if isinstance(x, dict) else x) for k, x in settings.items())
        self._special = {k: x for k, x in named if k.endswith("_token") and isinstance(x, str)}
        self._source = folder.text("chat_template.jinja")
        for name in ("tokenizer_config.json", "chat_template.json"):
            found = (folder.json(name, _TemplateFile) or _TemplateFile()).chat_template
            if isinstance(found, list):
                found = next((x.template for x in found if x.name == "default"), None)
            self._source = self._source or found

    @functools.cached_property
    def _template(self) -> "jinja2.Template":
        if self._source is None:
            raise InputError(f"{self._label} has no chat template, so a prompt is text or tokens")
        return _compiled(self._source)

    def encode(self, text: str, *, marked: bool = True) -> list[int]:
        """If `marked`, with the tokens that the tokenizer puts around a text, such as its start."""
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=marked).ids)
        except (TypeError, UnicodeError):
            raise InputError("the text has a lone surrogate, and so is no Unicode") from None

    def encode_chat(self, messages: Sequence[Message], *, for_reply: bool) -> list[int]:
        if not all(isinstance(x.get("role"), str) for x in messages):
            raise InputError("a message is a dict with a `role` and a `content`")
        try:
            text = self._template.render(
                messages=messages, add_generation_prompt=for_reply, **self._special
            )
        except InputError:
            raise
        except Exception as error:  # a template can fail in any way that Python can
            raise ModelError(f"the chat template of {self._label} has failed: {error}") from None
        return self.encode(text, marked=False)

    def transcript(self, stops: Sequence[str]) -> "Transcript":
        return Transcript(self._tokenizer, self._new_stream(skip_special_tokens=True), stops)


class Transcript:
    """A reply's text. It holds back half a character, and what may turn out to start a stop."""

    def __init__(self, tokenizer: Any, stream: Any, stops: Sequence[str]) -> None:
        self._tokenizer, self._stream, self._stops = tokenizer, stream, stops
        self.tokens: list[int] = []
        self.pieces: list[str] = []  # that have been given out
        self._held, self.has_stopped = "", False

    def add(self, token: int) -> str:
        self.tokens.append(token)
        return self._release(self._stream.step(self._tokenizer, token) or "", is_last=False)

    def finish(self) -> str:
        whole, known = self._tokenizer.decode(self.tokens), "".join(self.pieces) + self._held
        rest = whole[len(known) :] if whole.startswith(known) else ""
        return "" if self.has_stopped else self._release(rest, is_last=True)

    def _release(self, new: str, is_last: bool) -> str:
        text = self._held + new
        ends = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        self.has_stopped = bool(ends)
        if not ends and not is_last:
            starts = range(max(len(text) - max(map(len, self._stops), default=0), 0), len(text))
            ends = [at for at in starts if any(x.startswith(text[at:]) for x in self._stops)]
        end = min(ends, default=len(text))
        self._held = text[end:]
        self.pieces.append(text[:end])
        return text[:end]
