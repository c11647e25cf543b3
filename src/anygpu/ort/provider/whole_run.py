"""A run of a session in which the provider has every node.

ONNX Runtime then copies only the caller's inputs to us and our outputs to the caller, and both
outlive the run. So the inputs need no copy, and its work on the outputs can overlap the GPU's.
"""

import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from anygpu import activity
from anygpu.copying import copy_into
from anygpu.ir.dtypes import Array
from anygpu.ort.capi import values
from anygpu.ort.capi.values import TensorRef
from anygpu.ort.provider import memory
from anygpu.ort.provider.memory import Allocation, OutputPlacement
from anygpu.runtime.fence import Overflow
from anygpu.runtime.gpu_program import GpuProgram, Pending
from anygpu.runtime.plan import BoundPlan


class _InFlight(NamedTuple):
    program: GpuProgram
    pending: Pending
    inputs: Mapping[str, Array]  # for a repeat


class Patch(NamedTuple):
    """An output that is one of the caller's inputs with some rows replaced."""

    source: TensorRef
    rows: tuple[slice, ...]
    new: Array
    block: Allocation
    on_copy: Callable[[], None]  # if the output turns out to be other memory than the input

    def applied(self, target: Array) -> Array:
        self.on_copy()
        copy_into(target, self.source.view)
        target[self.rows] = self.new
        return target


class WholeRun:
    """By their addresses: inputs that are not yet copies, and outputs that are not yet written."""

    def __init__(self, is_terminated: Callable[[], bool]) -> None:
        self._is_terminated = is_terminated
        self._results: dict[str, Array] | None = None
        self.inputs: dict[int, tuple[TensorRef, Allocation]] = {}
        self._outputs: dict[int, tuple[str, OutputPlacement, Allocation]] = {}
        self.patches: dict[int, Patch] = {}
        self._flight: _InFlight | None = None

    def submit(self, program: GpuProgram, inputs: Mapping[str, Array]) -> BoundPlan:
        pending = program.submit(inputs, lends=False)
        self._flight, self._results = _InFlight(program, pending, inputs), None
        return pending.plan

    def _finish(self, flight: _InFlight) -> dict[str, Array]:
        if self._results is None:
            with activity.cancelled_by(self._is_terminated):
                try:
                    self._results = flight.pending.submission.wait(owned=False)
                except Overflow as overflow:
                    flight.program.widens(overflow)
                    again = flight.program.run(flight.inputs)
                    self._results = {name: np.asarray(x) for name, x in again.items()}
        return self._results

    def expect(self, address: int, name: str, placement: OutputPlacement) -> None:
        """The program's output `name` belongs at this address."""
        self._outputs[address] = name, placement, memory.block_of(address)

    def copy(self, source: TensorRef, target: int) -> None:
        address = source.address
        if address < memory.FIRST_ADDRESS <= target:
            # In parallel mode, the node runs on another thread, which reads the memory.
            self.inputs[target] = source, memory.write(target, source.view)
        elif self._flight and address in self._outputs and target < memory.FIRST_ADDRESS:
            view = values.tensor_ref(target, source.element, *source.shape).view
            copy_into(view, self._finish(self._flight)[self._outputs[address][0]])
        elif target < memory.FIRST_ADDRESS and (patch := self.patches.get(address)):
            if target == patch.source.address:
                patch.source.view[patch.rows] = patch.new
            else:
                patch.applied(values.tensor_ref(target, source.element, *source.shape).view)
        else:
            if not self.patches or target >= memory.FIRST_ADDRESS:
                self.settle()
            memory.copy(source, target)

    def settle(self) -> None:
        """Write what ONNX Runtime has not freed, such as an output that is bound to the device."""
        for address, (source, block) in self.inputs.items():
            if block.is_allocated:
                memory.write(address, source.view.copy())
        for address, patch in self.patches.items():
            if patch.block.is_allocated:
                memory.write(address, patch.applied(np.empty_like(patch.source.view)))
        self.inputs, self.patches = {}, {}
        if (flight := self._flight) is None:
            return
        results = self._finish(flight)
        for address, (name, placement, block) in self._outputs.items():
            if block.is_allocated:
                memory.write(address, results[name].copy(), placement)
        self._flight = None
        flight.program.retire(flight.pending)


class _CurrentRun(threading.local):
    run: WholeRun | None = None


current = _CurrentRun()


def start(is_terminated: Callable[[], bool]) -> None:
    current.run = WholeRun(is_terminated)


def end() -> None:
    try:
        if current.run is not None:
            current.run.settle()
    except Exception:  # but not Ctrl-C, after which this is called again
        current.run = None
        raise
    current.run = None
