"""The forms of a loop's results. Its body is explored until it takes all shapes that it gives."""

from collections.abc import Callable, Mapping, Sequence

import msgspec

from anygpu.errors import InputError, UnsupportedError
from anygpu.export.forms import Form, Leaf, of_data
from anygpu.export.points import Axis
from anygpu.ir import dtypes
from anygpu.ir.sizes import Size
from anygpu.module.module import Example, Key, Loop, Scan


def _slices(scan: Scan, wholes: Sequence[Form]) -> tuple[Size, list[Form]]:
    """The number of iterations, and what each gets."""
    if scan.batched is not None:
        raise UnsupportedError(f"{scan.node}: an export takes Scan only from opset 9 on")
    slices = []
    for whole, axis in zip(wholes, scan.axes, strict=True):
        if not -len(shape := [*whole.shape]) <= axis < len(shape):
            raise InputError(f"{scan.node}: an input of {len(shape)} axes has no axis {axis}")
        length = shape.pop(axis)
        slices.append(of_data(whole.dtype, tuple(shape)))
    return length, slices


def _general(node: str, form: Form, leaves: Sequence[Leaf], number: int, free: set[Size]) -> Form:
    """With a `free` axis in place of each size that the result `number` does not always have."""
    shape = [*form.shape]
    for results, points in leaves:
        result = results[number]
        if (result.dtype, len(result.shape)) != (form.dtype, len(shape)):
            raise UnsupportedError(f"{node}: a value changes its type or its number of axes")
        for axis, (size, other) in enumerate(zip(shape, result.shape, strict=True)):
            if size not in free and points.drawing([size - other]).values([size - other])[0].any():
                free.add(changing := Axis.of_data())
                shape[axis] = changing
    return of_data(form.dtype, tuple(shape))


def _stacked(loop: Loop | Scan, leaves: Sequence[Leaf], first: int, length: Size) -> list[Form]:
    results = []
    for number, stacked in enumerate(loop.stacked):
        dtype, shape, _ = leaves[0].results[first + number]
        shape = tuple(size if isinstance(size, int) else Axis.of_data() for size in shape)
        free: set[Size] = {size for size in shape if not isinstance(size, int)}
        shape = _general(loop.node, of_data(dtype, shape), leaves, first + number, free).shape
        if not -len(shape) - 1 <= stacked.axis <= len(shape):
            raise InputError(f"{loop.node} cannot stack {stacked.name!r} along axis {stacked.axis}")
        empty = Example(dtype, tuple(size if isinstance(size, int) else 0 for size in shape))
        loop.stacked[number] = msgspec.structs.replace(stacked, empty=empty)
        axis = stacked.axis % (len(shape) + 1)
        results.append(of_data(dtype, (*shape[:axis], length, *shape[axis:])))
    return results


def results_of(
    loop: Loop | Scan,
    inputs: Sequence[Form | None],
    around: Mapping[Key, Form],
    explore: Callable[[dict[Key, Form]], list[Leaf]],
) -> list[Form] | None:
    """None if the body refuses all sizes."""
    length: Size = Axis.of_data()
    if isinstance(loop, Loop):
        if any(x and x.dtype != dtypes.bool_ for x in inputs[1:2]):
            raise InputError(f"{loop.node}: its condition must be a bool")
        first, slices = [of_data(dtypes.int64, ()), of_data(dtypes.bool_, ())], list[Form]()
    else:
        first, (length, slices) = [], _slices(loop, [*filter(None, inputs[loop.states :])])
    states = [of_data(x.dtype, x.shape) for x in filter(None, inputs[len(first) :][: loop.states])]
    outer = {key: around[key] for key in loop.captured if key in around}
    start, free = int(isinstance(loop, Loop)), set[Size]()  # a Loop's first result is its condition
    while True:
        arguments = dict(zip(loop.arguments, [*first, *states, *slices], strict=True))
        if not (leaves := explore(outer | arguments)):
            return None
        known = len(free)
        states = [_general(loop.node, x, leaves, n, free) for n, x in enumerate(states, start)]
        if len(free) == known:
            break
    # The last iteration's sizes are not those with which it began.
    shapes = (tuple(Axis.of_data() if size in free else size for size in x.shape) for x in states)
    ended = [of_data(x.dtype, shape) for x, shape in zip(states, shapes, strict=True)]
    return ended + _stacked(loop, leaves, start + loop.states, length)
