"""Finds the buffers, parameters and entry point of the user's source, and rewrites them in place.

Every line keeps its number, so that the compiler's messages point at the user's file.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from anygpu.backends.base import Feature
from anygpu.errors import CompileError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType

_ELEMENTS = {
    **dict.fromkeys(("half", "float16_t"), dtypes.float16),
    **dict.fromkeys(("float", "float32_t"), dtypes.float32),
    **dict.fromkeys(("double", "float64_t"), dtypes.float64),
    **{f"{dtype.name}_t": dtype for dtype in dtypes.INTEGERS},
    "int": dtypes.int32,
    "uint": dtypes.uint32,
}
_PARAMETER_TYPES = ("int", "uint", "float", "bool")

_NEEDS = {
    Feature.FLOAT16: r"(half|float16_t)[234]?",
    Feature.FLOAT64: r"(double|float64_t)[234]?",
    Feature.INT8: r"u?int8_t[234]?",
    Feature.INT16: r"u?int16_t[234]?",
    Feature.INT64: r"u?int64_t[234]?",
    Feature.SUBGROUPS: r"Wave(Active|Get|Is|Match|Multi|Prefix|Read|Broadcast|Shuffle)\w*",
}

_COMMENT = r'"(?:\\.|[^"\\\n])*"|//[^\n]*|/\*[\s\S]*?\*/'
_BINDING = r"(?:\[\[?\s*vk::(?:binding\s*\([^)]*\)|push_constant)\s*\]\]?\s*)?"
_REGISTER = r"(?:\s*:\s*register\s*\([^)]*\))?"
_BUFFER = (
    rf"{_BINDING}\b(?:uniform\s+)?(RW)?StructuredBuffer\s*<\s*([^;(){{}}]+?)\s*>\s*(\w+)"
    rf"{_REGISTER}\s*;"
)
_SCALARS = (
    rf"{_BINDING}\b(?:cbuffer\s+\w+{_REGISTER}\s*\{{([^{{}}]*)\}};?|uniform\s+(\w+\s[\w\s,]+;))"
)
_ENTRY = r"\[\s*(?:numthreads|NumThreads)\s*\([^\]]*\]\s*(?:\[[^\]]*\]\s*)*void\s+(\w+)\s*\(([^{]*)"
_SUBSCRIPT = r"(\bInterlocked\w+\s*\(\s*)?(?<![\w.])(\w+)\s*\["
_REFUSED = {
    r"^[ \t]*(#\s*include|import)\b": "a kernel cannot include or import another file",
    r"\b(\w*ByteAddressBuffer|(Append|Consume)StructuredBuffer|(RW)?Buffer\s*<|(RW)?Texture\dD\w*"
    r"|ConstantBuffer|ParameterBlock|uniform)\b": (
        "a kernel takes only global StructuredBuffers, RWStructuredBuffers, and scalars that are "
        "`uniform` or in a cbuffer"
    ),
}


class Argument(NamedTuple):
    """A buffer that the source declares."""

    name: str
    type: str
    dtype: DType
    width: int  # elements in a vector
    written: bool


def _blank(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def _closing_bracket(text: str, start: int) -> int:
    depth = 1
    for match in re.compile(r"[\[\]]").finditer(text, start):
        depth += 1 if match[0] == "[" else -1
        if not depth:
            return match.start()
    return len(text)


class Source:
    """`text` calls `anygpu_buffer_<n>()` and `anygpu_scalar_<n>()`, which a launch defines."""

    def __init__(self, text: str, file: str, line: int) -> None:
        self._file, self._line = file, line
        self._code = re.sub(_COMMENT, lambda m: m[0] if m[0][0] == '"' else _blank(m[0]), text)
        self.needs = [
            f for f, pattern in _NEEDS.items() if re.search(rf"\b{pattern}\b", self._code)
        ]
        self.buffers: list[Argument] = []
        self.parameters: dict[str, str] = {}  # the type of each

        self._rewrite(_BUFFER, self._buffer)
        self._rewrite(_SCALARS, self._scalars)
        for pattern, message in _REFUSED.items():
            if match := re.search(pattern, self._code, re.MULTILINE):
                raise self._error(match.start(), message)
        self._code = re.sub(r"\b(RW)?StructuredBuffer\b", r"Checked\g<0>", self._code)
        self._bypass_accessors()
        self.entry = self._rename_entry()

        self.inputs = [buffer for buffer in self.buffers if not buffer.written]
        self.outputs = [buffer for buffer in self.buffers if buffer.written]
        if not self.inputs or not self.outputs:
            raise self._error(0, "a kernel needs a StructuredBuffer and a RWStructuredBuffer")
        path = file.replace("\\", "/").replace('"', "'").replace("\n", " ")
        self.text = f'#line {line} "{path}"\n{self._code}'

    def _error(self, position: int, message: str) -> CompileError:
        line = self._line + self._code.count("\n", 0, position)
        return CompileError(f"{self._file}:{line}: {message}")

    def _rewrite(self, pattern: str, replace: Callable[[re.Match[str]], Iterator[str]]) -> None:
        def at_top_level(match: re.Match[str]) -> str:
            before = self._code[: match.start()]
            if before.count("{") > before.count("}") or before.count("(") > before.count(")"):
                return match[0]
            return " ".join(replace(match)) + "\n" * match[0].count("\n")

        self._code = re.sub(pattern, at_top_level, self._code)

    def _buffer(self, match: re.Match[str]) -> Iterator[str]:
        access, element, name = match[1] or "", match[2], match[3]
        scalar, width = re.findall(r"(?s)^(.*?)([24]?)$", element)[0]
        if scalar not in _ELEMENTS:
            message = (
                f"the elements of {name!r} must be numbers, or vectors of 2 or 4, not {element}"
            )
            raise self._error(match.start(), message)
        getter = f"get {{ return anygpu_buffer_{len(self.buffers)}(); }}"
        self.buffers.append(
            Argument(name, element, _ELEMENTS[scalar], int(width or 1), bool(access))
        )
        yield f"property {access}StructuredBuffer<{element}> {name} {{ {getter} }}"

    def _scalars(self, match: re.Match[str]) -> Iterator[str]:
        for declaration in filter(str.strip, (match[1] or match[2] or "").split(";")):
            kind, *names = declaration.replace(",", " ").split()
            if kind not in _PARAMETER_TYPES or not all(map(str.isidentifier, names)):
                message = f"`{declaration.strip()}`: a parameter is one int, uint, float or bool"
                raise self._error(match.start(), message)
            for name in names:
                getter = f"get {{ return anygpu_scalar_{len(self.parameters)}(); }}"
                self.parameters[name] = kind
                yield f"property {kind} {name} {{ {getter} }}"

    def _bypass_accessors(self) -> None:
        """An atomic needs the memory itself, and a setter would rewrite all of a vector."""
        buffers = set(re.findall(r"RWStructuredBuffer\s*<[^>]*>\s*(\w+)", self._code))
        for match in reversed(list(re.finditer(_SUBSCRIPT, self._code))):
            code, start, name = self._code, match.end(), match[2]
            end = _closing_bracket(code, start)
            if name in buffers and (match[1] or code[end + 1 :].lstrip().startswith((".", "["))):
                index = f".data[{name}.place({code[start:end]})"
                self._code = code[: start - 1] + index + code[end:]

    def _rename_entry(self) -> str:
        entries = list(re.finditer(_ENTRY, self._code))
        if len(entries) != 1:
            message = f"one function must have [numthreads(x, y, z)], but {len(entries)} do"
            raise self._error(entries[1].start() if entries else 0, message)
        (entry,) = entries
        if "StructuredBuffer" in entry[2]:
            raise self._error(entry.start(2), "buffers must be global, not the entry's parameters")
        self._code = self._code[: entry.start(1)] + "run" + self._code[entry.end(1) :]
        return entry[1]
