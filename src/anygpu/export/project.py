"""Writes an export's folder: the runtime, each model's files, and a CMake project for them all."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from anygpu import files
from anygpu.errors import InputError
from anygpu.export import compiling, declarations, literals, names, printer, weights
from anygpu.export.profiles import Profile
from anygpu.export.program import Program
from anygpu.export.shaders import Compiler

# Each file begins with it, and no other is ever replaced or removed.
_MARK = "Written by `anygpu export`, which replaces this file."
_CMAKE = "CMakeLists.txt"

_MODEL_SOURCE = """\
#include <math.h>

#include "anygpu_module.h"
#include "{name}.h"

#if AGPU_RUNTIME != {runtime}
#error "{name} is of another version of anygpu than the runtime beside it. Export it again."
#endif

"""
_RUNTIME_TARGET = """\
cmake_minimum_required(VERSION 3.16)
project(anygpu_export LANGUAGES C)

find_package(Threads REQUIRED)
set(runtime {sources})
set(libraries Threads::Threads ${{CMAKE_DL_LIBS}} $<$<BOOL:${{UNIX}}>:m>)
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(NOT TARGET anygpu) # another export may have brought it
    add_library(anygpu STATIC ${{runtime}})
    target_link_libraries(anygpu PUBLIC ${{libraries}})
endif()
"""
_MODEL_TARGETS = """
add_library({name}_model STATIC {name}.c)
target_include_directories({name}_model PUBLIC ${{CMAKE_CURRENT_SOURCE_DIR}})
target_link_libraries({name}_model PUBLIC anygpu)

add_library({name}_shared SHARED EXCLUDE_FROM_ALL {name}.c ${{runtime}})
set_target_properties({name}_shared PROPERTIES OUTPUT_NAME {name})
target_include_directories({name}_shared PUBLIC ${{CMAKE_CURRENT_SOURCE_DIR}})
target_compile_definitions({name}_shared
    PRIVATE ANYGPU_BUILDING_LIBRARY INTERFACE ANYGPU_USING_LIBRARY)
target_link_libraries({name}_shared PRIVATE ${{libraries}})
"""


@functools.cache
def _runtime() -> tuple[dict[str, str], str]:
    """Its files, and a number that changes with them."""
    texts = declarations.fixed_files() | declarations.headers()
    digest = f"0x{hashlib.sha256(repr(texts).encode()).hexdigest()[:7]}"
    constants = texts["anygpu_constants.h"].replace(
        "#endif", f"#define AGPU_RUNTIME {digest}\n\n#endif"
    )
    return texts | {"anygpu_constants.h": constants}, digest


def _is_ours(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(len(_MARK) + len("\ufeff// ".encode()))
        return _MARK.encode() in start or start.startswith(weights.MAGIC.encode())
    return False


def _files_of(models: Iterable[str]) -> list[str]:
    return [f"{name}.{suffix}" for name in models for suffix in ("h", "c", "cs", "weights")]


def check(folder: Path, models: Collection[str]) -> None:
    """Makes the folder, and refuses it before the work if it has another's file in our place."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write to {folder}: {files.reason(error)}") from None
    for path in (folder / name for name in (_CMAKE, *_runtime()[0], *_files_of(models))):
        if path.exists() and not _is_ours(path):
            raise InputError(
                f"{path} was not written by anygpu export, so it is not replaced; "
                "choose another folder"
            )


def _write(path: Path, text: str) -> None:
    with files.replacing(path) as file:
        file.write(f"{'#' if path.name == _CMAKE else '//'} {_MARK}\n\n{text}".encode())


def models_in(folder: Path) -> list[str]:
    sources = (x for x in sorted(folder.glob("*.c")) if not x.name.startswith("anygpu_"))
    return [x.stem for x in sources if _is_ours(x) and x.stem == names.name_of(x.name)]


def runtime_sources() -> list[str]:
    return [name for name in _runtime()[0] if name.endswith(".c")]


def add(
    folder: Path,
    name: str,
    program: Program,
    profiles: Sequence[Profile],
    step: Callable[[], None] = lambda: None,
) -> None:
    """Compiles a program, and writes it beside those that the folder has."""
    check(folder, [name])
    with Compiler() as compiler:
        compiled = compiling.compile_all(program, profiles, compiler, step)
        with program.files or contextlib.nullcontext():
            definitions, stored = printer.printed(name, program, compiled, compiler)
    with (
        files.replacing(folder / f"{name}.weights") as file,
        program.files or contextlib.nullcontext(),
    ):
        stored.write(file)
    texts, runtime = _runtime()
    _write(folder / f"{name}.c", _MODEL_SOURCE.format(name=name, runtime=runtime) + definitions)
    _write(folder / f"{name}.h", names.header(name, program))
    _write(folder / f"{name}.cs", names.sharp_class(name, program))
    for path in folder.glob("anygpu_*.[ch]"):
        if path.name not in texts and _is_ours(path):  # of another version
            path.unlink()
    for each, text in texts.items():
        _write(folder / each, text)
    targets = (_MODEL_TARGETS.format(name=x) for x in models_in(folder))
    sources = literals.wrapped(" ".join(runtime_sources()))
    _write(folder / _CMAKE, "".join([_RUNTIME_TARGET.format(sources=f"\n    {sources}"), *targets]))
