"""C's literals, and a source file in which equal constants are defined once."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable
from typing import Any

NONE = "AGPU_NONE"
_PLAIN = re.compile(rb"[^ -~]|[\"\\?]")  # a question mark could begin a trigraph
_WIDTH = 100


def string(text: str | None) -> str:
    """Whatever the text is, it stays text. NULs stand for its spaces until it is `wrapped`."""
    if text is None:
        return "NULL"
    data = _PLAIN.sub(lambda x: b"\\%03o" % x[0][0], text.encode(errors="replace"))
    return '"' + data.decode().replace(" ", "\0") + '"'


def identifier(text: str) -> str:
    """What is fit to follow a letter in one."""
    letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9_]+", "_", letters).lstrip("_")


def integer(number: int) -> str:
    return "INT64_MIN" if number == -(2**63) else f"{number}"


def item(value: Any) -> str:
    """A string is C already, and a tuple or a dict is a structure."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return integer(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f".{name} = {item(x)}" for name, x in value.items()) + "}"
    return "{" + ", ".join(map(item, value)) + "}" if isinstance(value, tuple) else str(value)


def wrapped(text: str, indent: str = "    ") -> str:
    """At spaces, but not those in strings."""
    lines, start, room = [], 0, _WIDTH - len(indent) - 2
    while len(text) - start > room:
        end = text.rfind(" ", start, start + room)
        if end < 0 and (end := text.find(" ", start)) < 0:
            break
        lines.append(text[start:end])
        start = end + 1
    return f"\n{indent}".join([*lines, text[start:]]).replace("\0", " ")


def macro(name: str, items: Iterable[Any]) -> str:
    rows = textwrap.indent(",\n".join(wrapped(item(x)) for x in items), "    ")
    return f"#define {name}\n{rows}".replace("\n", " \\\n")


class Source:
    def __init__(self) -> None:
        self.definitions: list[str] = []
        self._names: dict[tuple[str, str], str] = {}

    def _define(self, kind: str, brackets: str, value: str) -> str:
        if (key := (kind + brackets, value)) not in self._names:
            stem = re.sub(r"^agpu_|_t$| .*", "", kind)
            self._names[key] = name = f"{stem}_{len(self._names)}"
            self.definitions.append(wrapped(f"static const {kind} {name}{brackets} = {value};"))
        return self._names[key]

    def pointer(self, kind: str, value: Any) -> str:
        return "&" + self._define(kind, "", item(value))

    def array(self, kind: str, items: Iterable[Any]) -> tuple[int, str]:
        """An AGPU_LIST."""
        listed = tuple(items)
        return len(listed), self._define(kind, "[]", item(listed)) if listed else "NULL"

    def indices(self, items: Iterable[int | str]) -> tuple[int, str]:
        return self.array("uint32_t", items)

    def numbers(self, items: Iterable[int]) -> tuple[int, str]:
        return self.array("int64_t", items)
