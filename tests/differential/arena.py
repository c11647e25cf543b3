"""Runs a plan one dispatch at a time, in memory of which every byte is watched.

Inputs, weights, outputs and scratch lie in one buffer, between guard bytes. It is copied after each
dispatch, which may change only the tensors that it declares as written. All other bytes are poison,
and a scratch value becomes poison again after its last use.
"""

import copy
import functools
import itertools

import numpy as np

from anygpu.backends.base import ALIGNMENT, Barrier, Copy, Memory, Span
from anygpu.compiler.schedule import Area
from anygpu.ir import sizes
from anygpu.runtime.encoding import Invocation, encode
from anygpu.runtime.fence import error_of
from anygpu.runtime.memory.tensor import HostBuffer, Tensor, dense_strides
from anygpu.runtime.plan import BoundPlan, locate_all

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
            name: self._place(x.dtype, shapes[name], layout)
            for name, x in program._signature.outputs.items()
            if name not in program._signature.aliases
        }
        self.plan, compilation = (
            program.bind(self.inputs, self.outputs),
            program._plans.compilation(),
        )
        self._bindings, self._keys = (
            compilation.names.resolved(self.plan.bindings),
            compilation.weights.keys,
        )
        schedule = compilation.schedules[self.plan.loaded.plan]
        self.steps = [step for step in schedule.steps if step.launch.groups != 0]

        self._tensors = {(Area.INPUT, name): x for name, x in self.inputs.items()}
        self._tensors |= {(Area.OUTPUT, name): x for name, x in self.outputs.items()}
        for key, weight in compilation.function.weights.items():
            self._tensors[Area.WEIGHT, key] = self._place(np.dtype(np.uint8), (weight.size,))
        self._tensors[Area.STATUS, None] = self._place(np.dtype(np.uint32), ())
        self._tensors[Area.SCRATCH, None] = self._place(np.dtype(np.uint8), (self.plan.scratch,))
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
                elements[...] = self._queue.download(
                    Span(self._program._plans.weights[name], 0, elements.size)
                )
            elif area is Area.STATUS:
                elements[...] = 0
        return image

    def _tensor(self, region):
        return self._tensors[region.area, self._keys.get(region.key, region.key)]

    def _range(self, region):
        _, start, size = self._tensor(region)._range()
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
                pairs = itertools.product(self._accesses(a), self._accesses(b))
                if any(x[0].written and self._overlap(x, y) for x, y in pairs):
                    raise Trespass(f"{a.info.kernel} races with {b.info.kernel}")

    def _dying(self, steps):
        """For each step, the scratch that nothing needs after it."""
        lives = {}
        for number, step in enumerate(steps):
            for region in step.regions:  # a concatenation's parts share one object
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
            tensor = self._tensor(region)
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
        aliased = {
            name: self.inputs[source] for name, source in self._program._signature.aliases.items()
        }
        tensors = self.outputs | aliased
        return {name: x._over(image, x._first_byte).copy() for name, x in tensors.items()}

    def _invocation(self):
        """With the weights in the arena too."""
        loaded, backend = copy.copy(self.plan.loaded), self._queue.backend
        keys = enumerate(loaded.plan.weights, loaded.first_weight)
        weights = {entry: self._tensors[Area.WEIGHT, key]._span() for entry, key in keys}
        loaded.table = loaded.table.copy()
        loaded.descriptors = locate_all(backend, weights, loaded.table)
        arguments = self._program._tensors(self.inputs, self.outputs)
        spans = {number: x._span() for number, x in arguments.items()}
        scratch = self._tensors[Area.SCRATCH, None]._span()
        return Invocation(BoundPlan(loaded, self.plan.bindings), spans, scratch)

    def run_watched(self):
        backend, size, block = self._queue.backend, self._size, self.plan.loaded.parameter_bytes
        steps = [step for step, grid in zip(self.steps, self.plan.grids(), strict=True) if grid[0]]
        self._check_levels(steps)

        image, whole = self._image(), Span(self._buffer, 0, size)
        source = backend.allocate(size + block, Memory.UPLOAD)
        status = self._tensors[Area.STATUS, None]
        levels, parameters = encode(
            [self._invocation()], Span(source, size, block), [status._span()]
        )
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
        for number, step in enumerate(steps):
            after = copies.mapped[number * size : (number + 1) * size].copy()
            self._check_writes(step, before, after)
            for x in dying[number]:
                after[x.start : x.stop] = image[x.start : x.stop]
            before = after
        if failed := int(status._over(before, status._first_byte)):
            raise error_of(self.plan.loaded.plan.checks[failed - 1])
        return self._results(before)

    def run_plainly(self, program):
        """As a user would, with the plan's own barriers and in the queue's scratch."""
        if not program._signature.aliases and all(x._dense for x in self._tensors.values()):
            return program.run(self._arrays)
        whole = Span(self._buffer, 0, self._size)
        self._queue.upload(self._image(), whole)
        program.run(self.inputs, self.outputs)
        return self._results(self._queue.download(whole))


def _meet(a, b):
    return max(a.start, b.start) < min(a.stop, b.stop)


def _gap(byte, span):
    return max(span.offset - byte, byte - span.offset - span.size + 1, 0)
