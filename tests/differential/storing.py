"""Programs whose constants lie in files, and whose functions have been stored and read back."""

import contextlib
import hashlib

import numpy as np

from anygpu.module import file
from anygpu.module.function import Extent, Function
from anygpu.runtime.gpu_program import GpuProgram


class ConstantFiles(contextlib.nullcontext):
    """Each constant is a file of its own."""

    def __init__(self):
        super().__init__()
        self._contents = {}

    def locate(self, array):
        name = hashlib.sha256(data := array.tobytes()).hexdigest()
        self._contents[name] = np.frombuffer(data, np.uint8)
        return Extent(name, 0, len(data))

    def read(self, extent):
        return self._contents[extent.file]

    def digest(self, extent):
        return bytes.fromhex(extent.file)


def read_back(program):
    """It has no compiler, and so runs only at the sizes that `program` has plans for."""

    def compiler():
        raise AssertionError("the stored function has asked for the compiler")

    plans = program._plans
    function = file.decode(file.encode(plans.function), Function)
    return GpuProgram(program._queue, function, compiler, plans._owner)
