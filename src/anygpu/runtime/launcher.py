"""Runs of a program on arrays of one size, which the host need not wait for at once."""

from collections.abc import Mapping

import numpy as np

from anygpu.ir.dtypes import Array
from anygpu.runtime.fence import Overflow
from anygpu.runtime.frame import Frame
from anygpu.runtime.gpu_program import GpuProgram


class Launcher:
    """Nothing about a run's arrays is checked: they have the types and shapes of `examples`."""

    def __init__(self, program: GpuProgram, examples: Mapping[str, Array]) -> None:
        self._program, self._identity = program, program._identity
        self._call = program._prepare(examples, {}, (), {}).call
        self.outputs, self.dispatches = self._call.outputs, self._call.executable.dispatches

    def start(self, inputs: Mapping[str, Array]) -> Frame:
        program = self._program
        program.watch(inputs)
        if (identity := program._identity) is not self._identity:  # it has widened a value
            self._call, self._identity = program._prepare(inputs, {}, (), {}).call, identity
        frame = program._lease(call := self._call)
        frame.start(call, inputs, program._scratch.at_least(call.numbers.scratch), {})
        return frame

    def finish(self, frame: Frame, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Waits for the outputs, which are valid until `release`."""
        try:
            return frame.finish()
        except Overflow as overflow:
            self._program.widens(overflow)
            return {k: np.asarray(x) for k, x in self._program.run(inputs).items()}

    def release(self, frame: Frame) -> None:
        """Only for a frame that has finished."""
        self._program._frames.append(frame)
