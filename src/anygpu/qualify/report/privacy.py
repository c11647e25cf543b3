"""Takes paths, the user's name and the host's out of messages that go into a report."""

import contextlib
import getpass
import os
import platform
import re
import sys
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path

from anygpu.qualify.report.schema import MachineReport

_PATH = re.compile(
    r"""(?<![\w./\\])(?:[A-Za-z]:[\\/]|\\\\|/(?=[^\s/]))"""
    r"""(?:[^\s'"()<>,;:\\/]+(?:\ [^\s'"()<>,;:\\/]+){0,2}[\\/]+)*[^\s'"()<>,;:]*"""
)


class Scrubber:
    def __init__(self, folders: Iterable[Path], names: Collection[str]) -> None:
        """`names` are the model's own, which often look like paths."""
        self._names = names
        known = [
            *map(str, folders),
            sys.prefix,
            tempfile.gettempdir(),
            os.path.expanduser("~"),
            os.curdir,
        ]
        paths = {os.path.abspath(x) for x in known}
        self._folders = sorted((x for x in paths if os.path.dirname(x) != x), key=len)[::-1]
        self._words = {platform.node(): "HOST", platform.node().partition(".")[0]: "HOST"}
        with contextlib.suppress(OSError, KeyError, ImportError):
            self._words[getpass.getuser()] = "USER"

    def _shorten(self, match: re.Match[str]) -> str:
        if match[0].rstrip(".") in self._names or match[0].split()[0] in self._names:
            return match[0]
        return re.split(r"[\\/]", match[0])[-1]

    def __call__(self, text: str) -> str:
        for folder in self._folders:  # first, since these may have any letters
            text = re.sub(rf"(?<![\w/]){re.escape(folder)}(?=[\\/])", "/folder", text)
        text = _PATH.sub(self._shorten, text)
        for word, mask in self._words.items():
            if word:
                text = re.sub(rf"(?<![\w/]){re.escape(word)}(?![\w/])", mask, text)
        return text

    def clean(self, machine: MachineReport) -> None:
        machine.notes = list(map(self, machine.notes))
        for result in machine.results:
            result.error = result.error and self(result.error)
            result.notes = list(map(self, result.notes))
            for fallback in result.fallbacks or ():
                fallback.reason = self(fallback.reason)
