"""A model's own header and C# class: its symbol, and the names of its inputs and outputs."""

import re
from collections.abc import Iterator
from pathlib import Path

from anygpu.export import literals
from anygpu.export.program import Program

_LONGEST = 100
# A header of one of these names would hide the system's, and Windows has no files of the last.
_TAKEN = re.compile(
    r"anygpu(_.*)?|std(arg|atomic|bool|def|int|io|lib)|assert|complex|ctype|errno|fenv|float|"
    r"inttypes|limits|locale|math|setjmp|signal|strings?|threads|time|uchar|wchar|wctype|alloca|"
    r"dlfcn|endian|fcntl|features|io|malloc|memory|process|pthread|sched|unistd|windows|d3d12|dxgi|"
    r"aux|con|nul|prn|(com|lpt)\d",
    re.IGNORECASE,
)

_HEADER = """\
#ifndef ANYGPU_MODEL_{name}_H
#define ANYGPU_MODEL_{name}_H

#include "anygpu.h"

{constants}

#ifdef __cplusplus
extern "C" {{
#endif

ANYGPU_API extern const anygpu_model {name}_model;

#ifdef __cplusplus
}}
#endif

#endif
"""
_CLASS = """\
#nullable enable

namespace AnyGpu;

public static class {name}_model
{{
{constants}

    public static Session Open(Options options, string? library = null) =>
        new("{name}", options, library);
}}
"""


def name_of(model: str) -> str:
    """What a model's files and its symbol are called."""
    name = literals.identifier(Path(model).stem)[:_LONGEST]
    is_fit = name[:1].isalpha() and not _TAKEN.fullmatch(name)
    return name if is_fit else f"model_{name}"[:_LONGEST].rstrip("_")


def _constants(program: Program) -> Iterator[tuple[str, str]]:
    """An identifier for each name."""
    taken: set[str] = set()
    for side, ports in (("input", program.inputs), ("output", program.outputs)):
        for number, port in enumerate(ports):
            identifier = f"{side}_{literals.identifier(port.name)[:_LONGEST] or number}"
            while identifier in taken:
                identifier += f"_{number}"
            taken.add(identifier)
            yield identifier, port.name


def header(name: str, program: Program) -> str:
    lines = (f"#define {name}_{k} {literals.string(x)}" for k, x in _constants(program))
    return _HEADER.format(name=name, constants="\n".join(lines).replace("\0", " "))


def _escaped(text: str) -> str:
    def units(match: re.Match[str]) -> str:
        return re.sub("(....)", r"\\u\1", match[0].encode("utf-16-be", "replace").hex())

    return re.sub(r'[^ -~]|["\\]', units, text)


def sharp_class(name: str, program: Program) -> str:
    lines = (f'    public const string {k} = "{_escaped(x)}";' for k, x in _constants(program))
    return _CLASS.format(name=name, constants="\n".join(lines))
