"""Prepares Slang for each API, and compiles it with the library in the `slangpy` wheel."""

import contextlib
import ctypes
import enum
import functools
import importlib.util
import os
import re
import struct
import sys
import threading
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Literal, TypeAlias

from anygpu import activity, ending
from anygpu.backends import cache, spirv
from anygpu.backends.base import Feature, Shader
from anygpu.backends.spirv import FloatModes
from anygpu.errors import CompileError, MissingShader

Target: TypeAlias = Literal["d3d12", "metal", "cuda", "vulkan"]

NO_COMPILER = (
    "there is no shader compiler. To use the GPU, install the package slangpy, or run `anygpu "
    "precompile` on a machine that has it and name its folder in ANYGPU_SHADERS or `shaders=`"
)

_WIDE = frozenset({Feature.INT64, Feature.FLOAT64})
_HALF = frozenset({Feature.FLOAT16, Feature.INT16})
# The most that kernels can use of a device whose shaders come from `modules_for`.
FEATURES: dict[Target, frozenset[Feature]] = {
    "d3d12": _WIDE | {Feature.FLOAT16, Feature.SUBGROUPS},
    "metal": _HALF | {Feature.INT64, Feature.INT8},
    "cuda": _WIDE | _HALF | {Feature.INT8, Feature.SUBGROUPS},
    "vulkan": _WIDE | _HALF | {Feature.INT8},
}

_CONSTANT = re.compile(r"^\[vk::constant_id\(\d+\)\] const int (\w+) = 1;$", re.MULTILINE)
# SlangPy finds only an entry point that names its stage.
_STAGE = re.compile(r'\[\s*shader\s*\(\s*"compute"\s*\)\s*\]')
_ENTRY = re.compile(r"(?=\[\s*numthreads\s*\()", re.IGNORECASE)
_WAVE_SIZE = re.compile(r"\[\s*WaveSize\s*\(")  # a custom kernel may have its own


class Format(enum.IntEnum):
    """What Slang can make, by the numbers of its SlangCompileTarget."""

    HLSL = 5
    SPIRV = 6
    DXIL = 10
    DXIL_ASSEMBLY = 11
    CUDA = 17
    PTX = 18
    METAL = 24


_SOURCE_LANGUAGE_SLANG = 1
_FLOATING_POINT_PRECISE = 2
_STAGE_COMPUTE = 6
_HEADER_BYTES = 20
_OP_SOURCE = 3

_SIGNATURES = {
    "spCreateSession": (c_void_p, c_char_p),
    "spDestroySession": (None, c_void_p),
    "spCreateCompileRequest": (c_void_p, c_void_p),
    "spDestroyCompileRequest": (None, c_void_p),
    "spAddCodeGenTarget": (c_int, c_void_p, c_int),
    "spFindProfile": (c_int, c_void_p, c_char_p),
    "spSetTargetProfile": (None, c_void_p, c_int, c_int),
    "spSetTargetFloatingPointMode": (None, c_void_p, c_int, c_int),
    "spProcessCommandLineArguments": (c_int, c_void_p, POINTER(c_char_p), c_int),
    "spAddTranslationUnit": (c_int, c_void_p, c_int, c_char_p),
    "spAddTranslationUnitSourceString": (None, c_void_p, c_int, c_char_p, c_char_p),
    "spAddEntryPoint": (c_int, c_void_p, c_int, c_char_p, c_int),
    "spCompile": (c_int, c_void_p),
    "spGetDiagnosticOutput": (c_char_p, c_void_p),
    "spGetEntryPointCode": (c_void_p, c_void_p, c_int, POINTER(c_size_t)),
}

# One of Slang's sessions serves one thread at a time, and takes 150 MB.
_MOST_SESSIONS = min((os.cpu_count() or 1) // 2, 4) or 1
_turns = threading.BoundedSemaphore(_MOST_SESSIONS)
_idle_sessions: list[int] = []
_compiling: set[int] = set()  # the threads that have a session, or wait for one
_source_locks = [threading.Lock() for _ in range(61)]  # so that no two compile the same


@functools.cache
def library_path() -> Path | None:
    """Found without importing SlangPy, which would load a whole renderer."""
    spec = importlib.util.find_spec("slangpy")
    folders = spec.submodule_search_locations if spec else None
    for folder in folders or ():
        for path in sorted(Path(folder).glob("*slang-compiler*")):
            if path.suffix not in (".lib", ".pdb"):
                return path
    return None


@functools.cache
def _compiler() -> ctypes.CDLL:
    path = library_path()
    if path is None:
        raise MissingShader(f"a shader has not been precompiled, and {NO_COMPILER}")
    try:
        if sys.platform == "win32":  # Slang does not look for its optimiser beside itself
            ctypes.CDLL(str(path.with_name("slang-glslang.dll")))
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise CompileError(f"cannot load the shader compiler: {error}") from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@contextlib.contextmanager
def _session(library: ctypes.CDLL) -> Iterator[int]:
    """Only one outlasts a spell of compiling."""
    _compiling.add(thread := threading.get_ident())
    try:
        with _turns:
            activity.check()  # each thread in the line would otherwise compile before Ctrl-C comes
            try:
                session = _idle_sessions.pop()
            except IndexError:
                session = library.spCreateSession(None)
                ending.has_loaded_native_code()
            try:
                yield session
            finally:
                if _idle_sessions and _compiling == {thread}:
                    with contextlib.suppress(IndexError):
                        while True:
                            library.spDestroySession(_idle_sessions.pop())
                _idle_sessions.append(session)
    finally:
        _compiling.discard(thread)


def translate(
    modules: Sequence[str], format: Format, *options: str, profile: str | None = None
) -> bytes:
    """The code of the first module's entry point `run`. The options are those of `slangc`."""
    library = _compiler()
    with _session(library) as session, contextlib.ExitStack() as stack:
        request = library.spCreateCompileRequest(session)
        stack.callback(library.spDestroyCompileRequest, request)
        target = library.spAddCodeGenTarget(request, format)
        if format is not Format.SPIRV:
            library.spSetTargetFloatingPointMode(request, target, _FLOATING_POINT_PRECISE)
        if profile is not None:
            library.spSetTargetProfile(
                request, target, library.spFindProfile(session, profile.encode())
            )
        arguments = (c_char_p * len(options))(*map(str.encode, options))
        if options and library.spProcessCommandLineArguments(request, arguments, len(options)) < 0:
            raise CompileError(library.spGetDiagnosticOutput(request).decode(errors="replace"))
        for index, source in enumerate(modules):
            name = b"linked%d" % index if index else b"kernel"
            unit = library.spAddTranslationUnit(request, _SOURCE_LANGUAGE_SLANG, name)
            path = name + b".slang"
            library.spAddTranslationUnitSourceString(request, unit, path, source.encode())
        library.spAddEntryPoint(request, 0, b"run", _STAGE_COMPUTE)
        if library.spCompile(request) < 0:
            raise CompileError(library.spGetDiagnosticOutput(request).decode(errors="replace"))
        size = c_size_t()
        code = library.spGetEntryPointCode(request, 0, ctypes.byref(size))
        return ctypes.string_at(code, size.value)


@functools.cache
def compiler_identity() -> tuple[str, int] | None:
    path = library_path()
    return None if path is None else (path.name, path.stat().st_size)


def _without_language(code: bytes) -> bytes:
    """Validation layers that are older than Slang refuse a module that names it as its source."""
    at = _HEADER_BYTES
    while at < len(code):
        op, words = struct.unpack_from("<HH", code, at)
        if op == _OP_SOURCE:
            return code[: at + 4] + bytes(4) + code[at + 8 :]
        at += 4 * words
    return code


def to_spirv(source: str) -> bytes:
    key = cache.key_of("amended", compiler_identity(), source)
    code = cache.load("shaders", key)
    if code is None:
        with _source_locks[hash(key) % len(_source_locks)]:
            code = cache.load("shaders", key)  # another thread may have been first
            if code is None:
                code = spirv.amended(translate([source], Format.SPIRV))
                cache.store("shaders", key, code)
    return _without_language(code)


def _keeping_ieee(modes: FloatModes) -> str:
    """Does what `spirv.with_float_controls` does, for SlangPy, which hides its SPIR-V."""
    instructions = [
        'OpExtension "SPV_KHR_float_controls"',  # SlangPy may make SPIR-V 1.3, which lacks them
        *dict.fromkeys(f"OpCapability {mode.name}" for mode, _ in modes),
        *(f"OpExecutionMode __entryPoint {mode.name} {width}" for mode, width in modes),
    ]
    return f"#define ANYGPU_KEEP_IEEE spirv_asm {{ {'; '.join(instructions)}; }};\n"


def modules_for(
    shader: Shader, target: Target, modes: FloatModes = (), *, pins_waves: bool = False
) -> list[str]:
    """Slang for SlangPy to link, since only Vulkan's own pipelines have specialisation.

    The constants are a module apart, so that Slang parses a source once for all its sizes.
    `pins_waves` needs Direct3D's Shader Model 6.6.
    """
    source = _CONSTANT.sub(r"extern static const int \1;", shader.source)
    attributes = '[shader("compute")] '
    if pins_waves and shader.subgroup and not _WAVE_SIZE.search(source):
        attributes += f"[WaveSize({shader.subgroup})] "
    source = _ENTRY.sub(attributes, _STAGE.sub("", source))
    if modes:
        source = _keeping_ieee(modes) + source
    values = zip(_CONSTANT.findall(shader.source), shader.constants, strict=True)
    constants = "".join(f"export static const int {name} = {x};" for name, x in values)
    return [f"#define ANYGPU_{target.upper()} 1\n{source}", *filter(None, [constants])]
