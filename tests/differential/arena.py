"""Runs a plan one dispatch at a time, in memory of which every byte is watched.

Inputs, weights, outputs and scratch lie in one buffer, between guard bytes. It is copied after each
dispatch, which may change only the tensors that it declares as written. All other bytes are poison,
and a scratch value becomes poison again after its last use.
"""

import functools
import itertools

import numpy as np

from anygpu.backends.base import ALIGNMENT, Barrier, Copy, Memory, Span
from anygpu.compiler.plan import Area
from anygpu.ir import sizes
from anygpu.runtime.fence import error_of
from anygpu.runtime.tensor import HostBuffer, Tensor, dense_strides

_GUARD = 2 * ALIGNMENT
_PATTERN = 1 << 16


class Trespass(AssertionError):
    """A dispatch has touched memory that is not its own."""


@functools.cache
def _pattern():
    halves = np.random.default_rng(0).integers(0, 1 << 16, _PATTERN + 1, np.uint16)
    return (halves | 0x7FC0).view(np.uint8)


def poison(size):
    """NaN in every float type. It varies, so that a kernel that copies guard bytes is noticed."""
    return np.resize(_pattern(), size)


def _strides(shape, layout):
    if layout == "transposed":
        return dense_strides(shape[::-1])[::-1]
    if layout == "spaced":
        return dense_strides([*shape[:-1], shape[-1] + 8]) if shape else ()
    return dense_strides(shape)


class Arena:
    """The memory for one run. `layout` is that of its arguments."""

    def __init__(self, program, arrays, layout="dense"):
        self._program, self._queue, self._arrays = program, program._queue, arrays
        self._size = _GUARD
        shapes = program.output_shapes({name: x.shape for name, x in arrays.items()})
        self.inputs = {k: self._place(x.dtype, x.shape, layout) for k, x in arrays.items()}
        self.outputs = {
            name: self._place(dtype, shapes[name], layout)
            for name, (dtype, _) in program._outputs.items()
            if name not in program._aliases
        }
        prepared = program._prepare(self.inputs, self.outputs, (), {})
        self._bindings, self._numbers = prepared.bindings, prepared.call.numbers
        self.executable = prepared.call.executable

        self._tensors = {(Area.INPUT, name): x for name, x in self.inputs.items()}
        self._tensors |= {(Area.OUTPUT, name): x for name, x in self.outputs.items()}
        for area, weight in program._resident:
            self._tensors[area, weight] = self._place(weight.dtype, (weight.array.size,))
        self._tensors[Area.STATUS, None] = self._place(np.dtype(np.uint32), ())
        self._tensors[Area.SCRATCH, None] = self._place(
            np.dtype(np.uint8), (self._numbers.scratch,)
        )
        self._buffer = self._queue.backend.allocate(self._size, Memory.DEVICE)
        for tensor in self._tensors.values():
            tensor._buffer = self._buffer

    def _place(self, dtype, shape, layout="dense"):
        start = self._size + dtype.itemsize * (layout == "shifted")
        strides = _strides(shape, layout)
        tensor = Tensor(self._queue, HostBuffer(0), "device", dtype, shape, strides, start)
        self._size = -(-(start + tensor._range().size) // ALIGNMENT) * ALIGNMENT + _GUARD
        return tensor

    def _image(self):
        image = poison(self._size)
        for key, tensor in self._tensors.items():
            area, name = key
            elements = tensor._over(image, tensor._first_byte)
            if area is Area.INPUT:
                elements[...] = self._arrays[name]
            elif area is Area.WEIGHT:
                elements[...] = name.array.transpose(name.order).astype(name.dtype).ravel()
            elif area is Area.STATUS:
                elements[...] = 0
        return image

    def _range(self, region):
        _, start, size = self._tensors[region.area, region.key]._range()
        if region.area is Area.SCRATCH:
            start += sizes.evaluate(region.offset, self._bindings)
            size = sizes.evaluate(region.size, self._bindings)
        return range(start, start + size)

    def _accesses(self, step):
        slots = zip(step.launch.slots, step.regions, strict=True)
        return [(slot, self._range(x)) for slot, x in slots if x.area is not Area.STATUS]

    def _overlap(self, *accesses):
        """The parts of a concatenation share its region, but none of its elements."""
        (first, x), (second, y) = accesses
        if x != y or first.tensor.dtype != second.tensor.dtype:
            return _meet(x, y)
        return np.intersect1d(self._places(first.tensor), self._places(second.tensor)).size > 0

    def _places(self, tensor):
        shape, strides, (offset,) = (
            [sizes.evaluate(size, self._bindings) for size in part]
            for part in (tensor.shape, tensor.strides, [tensor.offset])
        )
        return offset + sum(map(np.multiply, np.indices(shape, sparse=True), strides))

    def _check_levels(self, steps):
        """Dispatches between the same barriers run at once, on a real device."""
        for a, b in itertools.permutations(steps, 2):
            if a.level == b.level:
                pairs = itertools.product(self._accesses(a.step), self._accesses(b.step))
                if any(x[0].written and self._overlap(x, y) for x, y in pairs):
                    raise Trespass(f"{a.step.info.kernel} races with {b.step.info.kernel}")

    def _dying(self, steps):
        """For each step, the scratch that nothing needs after it."""
        lives = {}
        for number, ready in enumerate(steps):
            for region in ready.step.regions:  # a concatenation's parts share one object
                if region.area is Area.SCRATCH:
                    first = lives.get(id(region), (number,))[0]
                    lives[id(region)] = first, number, self._range(region)
        for number in range(len(steps)):
            alive = [x for first, last, x in lives.values() if first <= number < last]
            dead = {x for _, last, x in lives.values() if last == number and x}
            yield [x for x in dead if not any(_meet(x, other) for other in alive)]

    def _check_writes(self, step, before, after):
        changed = before != after
        for slot, region in zip(step.launch.slots, step.regions, strict=True):
            tensor = self._tensors[region.area, region.key]
            if region.area is Area.SCRATCH and slot.written:
                own = self._range(region)
                changed[own.start : own.stop] = False
            elif slot.written or region.area is Area.STATUS:
                tensor._over(changed.view(np.uint8), tensor._first_byte)[...] = 0
        if changed.any():
            at = int(changed.argmax())
            (area, name), tensor = min(
                self._tensors.items(), key=lambda item: _gap(at, item[1]._range())
            )
            name = name if isinstance(name, str) else ""
            raise Trespass(
                f"{step.info.kernel} made a stray write at byte {at - tensor._first_byte} of "
                f"{area.name.lower()} {name}, which has {tensor._range().size}"
            )

    def _results(self, image):
        aliased = {name: self.inputs[source] for name, source in self._program._aliases.items()}
        tensors = self.outputs | aliased
        return {name: x._over(image, x._first_byte).copy() for name, x in tensors.items()}

    def run_watched(self):
        backend, executable, size = self._queue.backend, self.executable, self._size
        steps = [x for x in executable.steps if executable.grid(x.step, self._numbers)[0]]
        self._check_levels(steps)

        image, whole = self._image(), Span(self._buffer, 0, size)
        source = backend.allocate(size + executable.parameter_bytes, Memory.UPLOAD)
        spans = {key: tensor._span() for key, tensor in self._tensors.items()}
        place = Span(source, size, executable.parameter_bytes)
        levels, parameters = executable.encode(self._numbers, spans, place)
        source.mapped[: size + parameters.size] = np.concatenate([image, parameters])
        copies = backend.allocate(size * len(steps), Memory.READBACK)

        dying = list(self._dying(steps))
        commands = [Copy(Span(source, 0, size), whole), Barrier()]
        for number, dispatch in enumerate(itertools.chain(*levels)):
            commands += [dispatch, Barrier(), Copy(whole, Span(copies, number * size, size))]
            for x in dying[number]:
                spans = (Span(buffer, x.start, len(x)) for buffer in (source, self._buffer))
                commands += [Barrier(), Copy(*spans)]
            commands.append(Barrier())
        self._queue.run(commands)

        before = image
        for number, ready in enumerate(steps):
            after = copies.mapped[number * size : (number + 1) * size].copy()
            self._check_writes(ready.step, before, after)
            for x in dying[number]:
                after[x.start : x.stop] = image[x.start : x.stop]
            before = after
        status = self._tensors[Area.STATUS, None]
        if failed := int(status._over(before, status._first_byte)):
            raise error_of(executable.checks[failed - 1])
        return self._results(before)

    def run_plainly(self):
        """As a user would, with the plan's own barriers and in the queue's scratch."""
        if not self._program._aliases and all(x._dense for x in self._tensors.values()):
            return self._program.run(self._arrays)
        whole = Span(self._buffer, 0, self._size)
        self._queue.upload([(self._image(), whole)])
        self._program.run(self.inputs, self.outputs)
        return self._results(self._queue.download(whole))


def _meet(a, b):
    return max(a.start, b.start) < min(a.stop, b.stop)


def _gap(byte, span):
    return max(span.offset - byte, byte - span.offset - span.size + 1, 0)
