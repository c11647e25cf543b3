"""Runs of a program on arrays of one size, which the host need not wait for at once."""

from collections.abc import Mapping

from anygpu.ir.dtypes import Array
from anygpu.runtime.frame import Frame
from anygpu.runtime.gpu_program import GpuProgram


class Launcher:
    """Nothing about a run's arrays is checked: they have the types and shapes of `examples`."""

    def __init__(self, program: GpuProgram, examples: Mapping[str, Array]) -> None:
        self._program, self._call = program, program._prepare(examples, {}, (), {}).call
        self.outputs, self.dispatches = self._call.outputs, self._call.executable.dispatches

    def start(self, inputs: Mapping[str, Array]) -> Frame:
        """The frame's `finish` waits for the outputs, which are valid until `release`."""
        program, call = self._program, self._call
        frame = program._lease(call)
        frame.start(call, inputs, program._scratch.at_least(call.numbers.scratch), {})
        return frame

    def release(self, frame: Frame) -> None:
        """Only for a frame that has finished."""
        self._program._frames.append(frame)
