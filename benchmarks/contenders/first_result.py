"""The least that a program does to get one result. It prints the time at which it has it."""

import sys
import time

import numpy as np

import anygpu

if __name__ == "__main__":
    model, device, inputs, output = sys.argv[1:]
    result = anygpu.Session(model, device, fallback=False).run(dict(np.load(inputs)))["output"]
    print(time.time())
    np.save(output, result)
