"""`Kernel`: the user's own shader, as an operation on the values of a graph."""

import inspect
import linecache
import numbers
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from anygpu.errors import InputError
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Expr, Shape, Size
from anygpu.kernels.custom.call import Call, output
from anygpu.kernels.custom.source import Argument, Source
from anygpu.kernels.problem import Stored

_RANGES = {"int": range(-(2**31), 2**31), "uint": range(2**32), "bool": range(2)}


def _place(text: str) -> tuple[str, int]:
    """The file and line of a string's first line, if one of the callers' files spells it out."""
    lines = [line.strip() for line in text.splitlines()]
    frame = inspect.currentframe()
    while frame is not None and lines:
        file = frame.f_code.co_filename
        theirs = linecache.getlines(file)
        for start in range(len(theirs) - len(lines) + 1):
            if all(line in theirs[start + i] for i, line in enumerate(lines)):
                return file, start + 1
        frame = frame.f_back
    return "<kernel>", 1


def _read(path: Path) -> Source:
    try:
        return Source(path.read_text(encoding="utf-8-sig"), str(path), 1)
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read the kernel {path}: {error}") from None


def _sizes(what: str, given: object) -> Shape:
    if not isinstance(given, Sequence) or not all(
        isinstance(n, Expr) or (isinstance(n, numbers.Integral) and int(n) >= 0) for n in given
    ):
        raise InputError(f"{what} must be a sequence of sizes, but is {given!r}")
    return tuple(n if isinstance(n, Expr) else int(n) for n in given)


class Kernel:
    """A compute shader in Slang or HLSL. Calling it on values adds a node to their graph.

    `source` is the text, or the `Path` of a file. Its `StructuredBuffer`s are the inputs and its
    `RWStructuredBuffer`s the outputs, in the order of their declarations, each dense and row-major.
    Scalars that are `uniform` or in a `cbuffer` are parameters. The function with `[numthreads]`
    is the entry point, and gives the kernel its `name` by default.

    `numpy` is its definition, for the CPU device. It takes the input arrays and, by keyword, those
    parameters that it names, and returns an array for each output.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        numpy: Callable[..., Any] | None = None,
        name: str | None = None,
    ) -> None:
        self._source = (
            Source(source, *_place(source)) if isinstance(source, str) else _read(Path(source))
        )
        self._numpy = numpy
        self.name = name or self._source.entry

    def __repr__(self) -> str:
        return f"<Kernel {self.name}>"

    def __call__(
        self,
        *inputs: Value,
        outputs: Sequence[tuple[Sequence[Size], DTypeLike]],
        groups: Sequence[Size],
        parameters: dict[str, float | Size] | None = None,
        zeroed: bool = False,
    ) -> tuple[Value, ...]:
        """A value for each (shape, type) of `outputs`.

        `groups` counts the workgroups along one to three axes. It, the shapes and the `parameters`
        may be arithmetic on symbolic sizes. The outputs start as zeros if `zeroed`, and otherwise
        the kernel must write all their elements.
        """
        source = self._source
        for what, buffers, given in (
            ("inputs", source.inputs, inputs),
            ("outputs", source.outputs, outputs),
        ):
            if len(given) != len(buffers):
                names = [buffer.name for buffer in buffers]
                raise InputError(f"{self} has the {what} {names}, but got {len(given)}")
        if not all(isinstance(x, Value) for x in inputs):
            raise InputError(
                f"{self} takes values of a graph; Graph.constant makes one of an array"
            )
        if not all(isinstance(x, Sequence) and len(x) == 2 for x in outputs):
            raise InputError(f"{self}: each output is a (shape, type), but got {outputs}")
        results = tuple(
            Stored.dense(dtypes.as_dtype(dtype), _sizes(f"{self}: an output's shape", shape))
            for shape, dtype in outputs
        )
        grid = _sizes(f"{self}: groups", groups)
        if not 1 <= len(grid) <= 3:
            raise InputError(f"{self}: groups has one to three axes, but is {list(grid)}")
        x, y, z = (*grid, 1, 1)[:3]

        call = Call(self.name, source, self._numpy, results, (x, y, z), zeroed)
        scalars = self._parameters(parameters or {})
        values = tuple(output(inputs, call, number, scalars) for number in range(len(results)))
        for buffer, value in zip(source.inputs + source.outputs, inputs + values, strict=True):
            self._check(buffer, value)
        return values

    def _check(self, buffer: Argument, value: Value) -> None:
        where = f"{self}: {buffer.name!r} holds {buffer.type}"
        if buffer.dtype == dtypes.uint32 and not buffer.written and value.dtype.itemsize < 4:
            return  # packed words, which need no narrow types of a device
        if buffer.dtype != value.dtype:
            raise InputError(f"{where}, but got {value.dtype}")
        message = f"{where}, so {value.size} elements must be a multiple of {buffer.width}"
        value.graph.guards.require_equal(value.size % buffer.width, 0, message)

    def _parameters(self, given: dict[str, float | Size]) -> tuple[float | Size, ...]:
        declared = self._source.parameters
        if given.keys() != declared.keys():
            raise InputError(f"{self} has the parameters {list(declared)}, but got {list(given)}")

        def checked(name: str, kind: str, number: Any) -> float | Size:
            if isinstance(number, Expr):
                return number
            if kind == "float" and isinstance(number, numbers.Real):
                return float(number)
            if isinstance(number, numbers.Integral) and int(number) in _RANGES[kind]:
                return int(number)
            raise InputError(f"{self}: the parameter {name!r} is {kind}, but got {number!r}")

        return tuple(checked(name, kind, given[name]) for name, kind in declared.items())
