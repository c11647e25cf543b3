"""What a kernel is asked to do, and the launches that it answers with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from anygpu.backends.base import Capabilities, Shader
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Kind, Op, Source, Value
from anygpu.ir.guards import Guards
from anygpu.ir.interpret import describe
from anygpu.ir.reshaping import reshape_index
from anygpu.ir.sizes import Shape, Size
from anygpu.ops import views

# Axes, from the outermost in memory to the innermost.
Order: TypeAlias = tuple[int, ...]

# Its input, stored with its axes in `order`. This is how weights are packed and layouts change.
PACK = Op("pack", Kind.POINTWISE, lambda x, order, output=None: x)

# Views that read one tensor at computed indices, so that any loader can go through them.
PLAIN_VIEWS = (
    views.RESHAPE,
    views.TRANSPOSE,
    views.BROADCAST,
    views.SLICE,
    views.PAD,
    views.WINDOWS,
)


def pack(x: Value, order: Order, output: str | None = None) -> Value:
    return x.graph.add(PACK, [x], x.dtype, x.shape, order=order, output=output)


def base_of(value: Value) -> Value:
    """The value that a chain of plain views reads."""
    while value.op in PLAIN_VIEWS:
        value = value.inputs[0]
    return value


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor in memory. Strides and offset count elements from a 16-byte boundary."""

    dtype: DType
    shape: Shape
    strides: Shape
    offset: Size = 0
    narrowed: bool = False  # in float16 only while its values fit, so an overflow is reported

    @classmethod
    def dense(cls, dtype: DType, shape: Shape, order: Order | None = None) -> "Stored":
        return cls(dtype, shape, sizes.dense_strides(shape, order))

    def position(self, index: Shape) -> Size:
        steps = zip(index, self.strides, self.shape, strict=True)
        return sizes.total([self.offset, *(i * stride for i, stride, size in steps if size != 1)])

    def extent(self) -> Size:
        """The position after its last element."""
        return self.position(tuple(size - 1 for size in self.shape)) + 1


# The word that a kernel writes a failed check's number to.
STATUS = Stored.dense(dtypes.uint32, ())


class Assertion(NamedTuple):
    """A condition that a kernel tests as it runs. Its message becomes the run's error."""

    value: Value  # that the kernel computes
    fault: str  # which follows the value's description
    is_overflow: bool = False  # of float16

    @property
    def message(self) -> str:
        return f"{describe(self.value)}{self.fault}"


class Slot(NamedTuple):
    tensor: Stored
    written: bool


@dataclass(frozen=True)
class Launch:
    """One dispatch. Its parameter block has 8 bytes for each slot, then 4 for each parameter."""

    shader: Shader
    slots: tuple[Slot, ...]
    parameters: tuple[Size | Assertion, ...]
    groups: Size | tuple[Size, Size, Size]  # a number, of which more may be started, or a grid
    counts: tuple[Size, ...] = ()  # what its 32-bit indices run up to, besides its slots' sizes
    wrapping: frozenset[Size] = frozenset()  # parameters of which only the low 32 bits matter


@dataclass(frozen=True)
class Problem:
    """Compute `root` into `target`, from stored values.

    At most one value on the way needs a kernel of its own: the `anchor`. What lies before it is
    fused into its loaders, and what lies after it is its epilogue, whose views are `path`.
    """

    root: Value
    target: Stored
    anchor: Value
    path: tuple[Value, ...]
    stored: Mapping[Value, Stored]
    orders: Mapping[Value, Order]
    capabilities: Capabilities
    guards: Guards
    specialised: bool = True  # whether its pipeline may be for its fixed sizes alone

    def source(self, value: Value) -> Stored | None:
        """Where `value` can be loaded from, unless this kernel has to compute it."""
        return None if value is self.root else self.stored.get(value)

    def operand_type(self, *operands: Value) -> DType | None:
        """The type of the stored tensors that the operands are views of, if they have just one.

        Weights that the loader computes take the type of the others.
        """
        types = set()
        for value in operands:
            while self.source(value) is None and value.op in PLAIN_VIEWS:
                value = value.inputs[0]
            if (tensor := self.source(value)) is not None:
                types.add(tensor.dtype)
            elif value.source is not Source.CONSTANTS or not value.inputs:
                return None
        return types.pop() if len(types) == 1 else None

    def is_half(self, *operands: Value) -> bool:
        dtype = self.operand_type(*operands)
        return dtype is not None and dtype == dtypes.float16

    def root_index(self, index: Shape) -> Shape:
        """Where the anchor's element at `index` ends up in the root."""
        return self.path_indices(index)[-1]

    def path_indices(self, index: Shape) -> list[Shape]:
        """The anchor's `index`, and then where that element lies in each view of the path."""
        indices = [index]
        for view in self.path:
            if view.op is views.TRANSPOSE:
                index = tuple(index[axis] for axis in view.attrs["order"])
            else:
                index = reshape_index(index, view.inputs[0].shape, view.shape)
            indices.append(index)
        return indices


def unravel_in_order(position: Size, shape: Shape, axes: Order) -> dict[int, Size]:
    """The index along each of `axes`, when `position` counts through them in that order."""
    return dict(zip(axes, sizes.unravel(position, tuple(shape[a] for a in axes)), strict=True))
