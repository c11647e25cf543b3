"""Assembles a shader from a kernel's template and the functions that were generated for it."""

import functools
import re
from collections.abc import Iterable
from importlib import resources

import numpy as np

from anygpu.backends.base import GRID_WIDTH, PARAMETER_BYTES, Capabilities, Feature, Shader
from anygpu.errors import UnsupportedError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType
from anygpu.ir.sizes import Expr, Size
from anygpu.kernels.codegen import scalars
from anygpu.kernels.codegen.pruning import Library
from anygpu.kernels.problem import Assertion, Launch, Problem, Slot, Stored

_MOST_FIXED_PARAMETERS = 256  # half of a block, which leaves room for slots and symbols

UNITS = {1: "uint8_t", 2: "uint16_t", 4: "uint", 8: "uint2", 16: "uint4"}


@functools.cache
def template(path: str) -> str:
    """A `.slang` file of this package, with the files that it includes."""
    text = resources.files("anygpu.kernels").joinpath(path).read_text(encoding="utf-8")

    def included(match: re.Match[str]) -> str:
        line = text.count("\n", 0, match.end()) + 2
        return f'{template(match[1])}#line {line} "{path}"'

    return f'#line 1 "{path}"\n' + re.sub(r'^#include "(.+)"$', included, text, flags=re.MULTILINE)


_library = functools.cache(Library)


@functools.lru_cache(maxsize=256)
def _source(defines: str, library: Library, code: str) -> str:
    """Cached, so that a thousand like layers hold their source once."""
    return "\n".join([defines, library.needed_by(f"{defines}\n{code}"), code])


def wrapped(number: int) -> int:
    """The int32 with the same low bits."""
    return (number + 2**31) % 2**32 - 2**31


def _is_near(tensor: Stored) -> bool:
    """Whether 32 bits are sure to count its bytes."""
    extent = tensor.extent()
    return isinstance(extent, int) and extent * tensor.dtype.itemsize < 2**32


class Builder:
    """Collects what generated code refers to.

    A fixed size becomes a specialisation constant and a symbolic one a parameter, so the source
    holds no size at all: layers that differ only in their sizes share one compiled shader, and
    the driver still folds what is fixed. Unless the problem is `specialised`, fixed sizes are
    parameters too, so that such layers also share one pipeline.
    """

    def __init__(self, problem: Problem, *, short_offsets: bool = False) -> None:
        """`short_offsets` are unsigned, so they are for kernels whose loops only go forwards."""
        self.problem = problem
        self._short_offsets = short_offsets
        self.functions: list[str] = []
        self._defines: dict[str, object] = {"LAST_STATEMENT": ""}
        self._constants: list[int] = []
        self._parameters: list[Size | Assertion] = []
        self._exact: set[Size | Assertion] = set()
        self._slots: dict[tuple[Stored, int], str] = {}
        self._written: set[Stored] = set()
        self._types: set[str] = set()
        self._counts: dict[Size, None] = {}

    def has(self, feature: Feature) -> bool:
        return feature in self.problem.capabilities.features

    def define(self, **macros: object) -> None:
        """Settings that shape the code, such as tile sizes."""
        self._defines.update({k: int(v) if isinstance(v, bool) else v for k, v in macros.items()})

    def sizes(self, **sizes: Size) -> None:
        """Sizes that the template refers to by name."""
        self.define(**{name: self.size(size) for name, size in sizes.items()})
        self.counts(sizes.values())

    def counts(self, counts: Iterable[Size]) -> None:
        """Indices run up to these, so the kernel is refused for sizes at which they overflow."""
        self._counts.update(dict.fromkeys(counts))

    def size(self, size: Size | Assertion) -> str:
        """A fixed one wraps around. A run is refused where a symbolic one would."""
        self._exact.add(size)
        return self.wrapping(size)

    def wrapping(self, size: Size | Assertion) -> str:
        """For a term of an index: wrapping changes no sum of products that ends in range."""
        if isinstance(size, int):
            size = wrapped(size)
            if self.problem.specialised or len(self._parameters) >= _MOST_FIXED_PARAMETERS:
                self._constants.append(size)
                return f"c{len(self._constants) - 1}"
        elif size in self._parameters:
            return f"parameters.p{self._parameters.index(size)}"
        self._parameters.append(size)
        return f"parameters.p{len(self._parameters) - 1}"

    def number(self, number: float, dtype: DType) -> str:
        wide = np.dtype(f"{'f' if dtype in dtypes.FLOATS else 'i'}{max(dtype.itemsize, 4)}")
        if dtype == dtypes.bool_:
            return "true" if number else "false"
        with np.errstate(over="ignore"):
            bits = np.array([number], dtypes.widened(dtype)).astype(wide).view(np.int32)
        words = [f"uint({self.size(int(word))})" for word in bits]
        self.type(dtype)
        return scalars.from_words(scalars.register_type(dtype), words)

    def type(self, dtype: DType) -> str:
        self._types.add(name := scalars.type_name(dtype))
        return name

    def slot(self, tensor: Stored, unit_bytes: int, *, written: bool = False) -> str:
        """The first arguments of LOAD and STORE, for `tensor` as an array of such units."""
        if written:
            self._written.add(tensor)
        name = self._slots.setdefault((tensor, unit_bytes), f"slot{len(self._slots)}")
        return f"{UNITS[unit_bytes]}, {name}"

    def unit_bytes(self, tensor: Stored, wanted: int) -> int:
        """The unit to access `tensor` by. A bound buffer has one type, so the first use decides."""
        if self.has(Feature.DEVICE_ADDRESSES):
            return wanted
        return next((unit for known, unit in self._slots if known is tensor), wanted)

    def launch(self, path: str, groups: Size, *, subgroups: bool = False) -> Launch:
        capabilities = self.problem.capabilities
        self.sizes(GROUPS=groups)
        if len(self._slots) > capabilities.buffers and not self.has(Feature.DEVICE_ADDRESSES):
            raise UnsupportedError(f"a kernel needs {len(self._slots)} buffers, which is too many")
        if 8 * len(self._slots) + 4 * (len(self._parameters) + 1) > PARAMETER_BYTES:
            raise UnsupportedError("a kernel has too many symbolic sizes")

        subgroup = capabilities.subgroup if subgroups else 0
        # Unrolled, a loop of products keeps two turns' operands and sums in registers.
        is_roomy = capabilities.registers > Capabilities.registers
        self.define(
            SHORT_OFFSETS=self._short_offsets and all(_is_near(x) for x, _ in self._slots),
            DEVICE_ADDRESSES=self.has(Feature.DEVICE_ADDRESSES),
            HAS_FLOAT16=self.has(Feature.FLOAT16),
            SUBGROUP=subgroup,
            GRID_WIDTH=GRID_WIDTH,
            UNROLL_FOR_SPEED="[unroll]" if capabilities.unrolls else "[loop]",
            UNROLL_IF_ROOMY="UNROLL_FOR_SPEED" if is_roomy else "[loop]",
        )
        for name in ("int", "uint", "int64_t", "uint64_t", "double"):
            self.define(**{f"USES_{name.upper()}": name in self._types})
        libraries = ["targets", "access", "math", "formats"]
        if not self.has(Feature.INT64) and self._types & {"int64_t", "uint64_t"}:
            libraries.insert(libraries.index("math"), "long")
        if any("op_threefry" in x or "op_dropped" in x for x in self.functions):
            libraries.append("random")
        slots = [f"{UNITS[unit]}, {name}" for (_, unit), name in self._slots.items()]
        defines = "\n".join(f"#define {name} {value}" for name, value in self._defines.items())
        library = _library(*(template(f"codegen/{name}.slang") for name in libraries))
        lines = [
            '#line 1 "generated"',
            "struct Parameters {",
            *(f"    SLOT_PARAMETER({slot});" for slot in slots),
            *(f"    int p{i};" for i in range(len(self._parameters))),
            "    int first_group;",
            "};",
            "[[vk::binding(0)]] ConstantBuffer<Parameters> parameters;",
            *(f"SLOT_BINDING({slot}, {i})" for i, slot in enumerate(slots, 1)),
            *(f"[vk::constant_id({i})] const int c{i} = 1;" for i in range(len(self._constants))),
            *self.functions,
            template(path),
            template("codegen/entry.slang"),
        ]
        return Launch(
            Shader(_source(defines, library, "\n".join(lines)), tuple(self._constants), subgroup),
            tuple(Slot(tensor, tensor in self._written) for tensor, _ in self._slots),
            (*self._parameters, 0),
            groups,
            tuple(self._counts),
            frozenset(x for x in self._parameters if isinstance(x, Expr) and x not in self._exact),
        )
