"""The part of ONNX Runtime's C interface that a provider calls."""

import ctypes
import functools
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anygpu.errors import Error, UnsupportedError

NAME = "AnyGpuExecutionProvider"
VERSION = 25  # of the oldest ONNX Runtime that takes a plug-in by its name
CPU, GPU = 0, 1  # as kinds of hardware and of memory alike
WORD = ctypes.sizeof(c_void_p)


@functools.cache
def tables() -> dict[str, dict[str, tuple[int, str | None]]]:
    """Each structure's functions in order, with their numbers of arguments and their results."""
    read: dict[str, Any] = json.loads(Path(__file__).with_name("tables.json").read_bytes())
    return read


@functools.cache
def array_of_words(count: int) -> Any:
    """ctypes forgets an array's type at each collection, and is slow to make it again."""
    return c_size_t * count


def words(address: int, count: int) -> list[int]:
    items: list[int] = array_of_words(count).from_address(address)[:] if count else []
    return items


def put(address: int, value: int, index: int = 0) -> None:
    c_size_t.from_address(address + index * WORD).value = value


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="backslashreplace")


def path_at(address: int) -> str:
    if sys.platform == "win32":
        return ctypes.wstring_at(address)
    return os.fsdecode(ctypes.string_at(address))


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


@functools.cache
def _functions(base: int) -> dict[str, Any]:
    get_api, get_version = words(base, 2)
    version = text(ctypes.CFUNCTYPE(c_char_p)(get_version)())
    if release_of(version) < (1, VERSION):
        raise UnsupportedError(f"it needs ONNX Runtime 1.{VERSION} or later, and this is {version}")
    found: dict[str, Any] = {"base": base, "release": release_of(version)}

    def bind(name: str, table: int) -> None:
        functions = tables()[name]
        for (function, (count, result)), address in zip(
            functions.items(), words(table, len(functions)), strict=True
        ):
            # They are short, so they keep the GIL: another thread would hold it for milliseconds.
            # Each argument is a pointer, or an integer that is passed like one.
            returns = getattr(ctypes, result) if result else None
            found[function] = ctypes.PYFUNCTYPE(returns, *[c_void_p] * count)(address)

    bind("OrtApi", ctypes.CFUNCTYPE(c_void_p, c_uint32)(get_api)(VERSION))
    bind("OrtEpApi", found["GetEpApi"]())
    bind("OrtModelEditorApi", found["GetModelEditorApi"]())
    return found


class OrtApi(threading.local):
    """Has each function as an attribute: those of the ONNX Runtime that called this thread last."""

    base = 0
    release: tuple[int, ...]

    if TYPE_CHECKING:  # defining it would slow every attribute down

        def __getattr__(self, name: str) -> Callable[..., Any]: ...

    def use(self, base: int) -> None:
        vars(self).update(_functions(base))

    def check(self, status: int | None) -> None:
        if status:
            message = text(self.GetErrorMessage(status))
            self.ReleaseStatus(status)
            raise Error(message)

    def get(self, function: Callable[..., Any], *arguments: Any) -> int:
        """The pointer or the unsigned number that a function writes to its last argument."""
        result = c_size_t()
        if status := function(*arguments, ctypes.addressof(result)):
            self.check(status)
        return result.value

    @contextmanager
    def owned(self, kind: str, function: Callable[..., Any], *arguments: Any) -> Iterator[int]:
        """Like `get`, for what must be released, such as a `Value`."""
        handle = self.get(function, *arguments)
        try:
            yield handle
        finally:
            getattr(self, f"Release{kind}")(handle)

    def get_text(self, function: Callable[..., Any], handle: int) -> str:
        address = self.get(function, handle)
        return text(ctypes.string_at(address)) if address else ""

    def get_all(self, kind: str, what: str, handle: int) -> list[int]:
        """Such as a `Node`'s `Inputs`. One that is left out is 0."""
        count = self.get(getattr(self, f"{kind}_GetNum{what}"), handle)
        items = (c_size_t * count)()
        if count:
            self.check(getattr(self, f"{kind}_Get{what}")(handle, items, count))
        return items[:]

    def take_pairs(self, pairs: int) -> dict[str, str]:
        """Read an `OrtKeyValuePairs`, and release it."""
        keys, values, count = c_size_t(), c_size_t(), c_size_t()
        self.GetKeyValuePairs(pairs, *map(ctypes.byref, (keys, values, count)))
        sides = (map(ctypes.string_at, words(side.value, count.value)) for side in (keys, values))
        entries = {text(key): text(value) for key, value in zip(*sides, strict=True)}
        self.ReleaseKeyValuePairs(pairs)
        return entries


api = OrtApi()
