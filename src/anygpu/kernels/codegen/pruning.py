"""Leaves out the library's functions that a kernel does not call.

Slang checks every function that it is given, and unused ones would take a third of its time.
"""

import functools
import re
from collections import defaultdict

# One on a line of its own, or with braces that start their lines.
_FUNCTION = re.compile(r"^\w+ (\w+)\([^)]*\)(?: \{.*\}|\n\{\n(?:.*\n)*?\})$", re.MULTILINE)
_MOST_REMEMBERED = 256


def _names_in(code: str) -> set[str]:
    return {*re.findall(r"\w+", re.sub(r"//.*", "", code))}


class Library:
    """Overloads are kept or left out together, and lines keep their numbers."""

    def __init__(self, *files: str) -> None:
        self._text = "\n".join(files)
        self._calls: dict[str, set[str]] = defaultdict(set)
        for function in _FUNCTION.finditer(self._text):
            self._calls[function[1]] |= _names_in(function[0])
        self._in_macros = _names_in(_FUNCTION.sub("", self._text))
        self._with = functools.lru_cache(_MOST_REMEMBERED)(self._pruned)

    def _pruned(self, called: frozenset[str]) -> str:
        kept, new = set[str](), called | self._in_macros
        while new:
            kept |= new
            new = frozenset(x for name in new for x in self._calls.get(name, ())) - kept
        return _FUNCTION.sub(
            lambda x: x[0] if x[1] in kept else "\n" * x[0].count("\n"), self._text
        )

    def needed_by(self, code: str) -> str:
        return self._with(frozenset(self._calls.keys() & _names_in(code)))
