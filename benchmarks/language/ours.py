"""Times `LanguageModel` on a folder, and checks its logits against ONNX Runtime's."""

import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import anygpu
from anygpu.language.cache import KeyValueCache
from anygpu.runtime.plans import waiting_for_the_best
from benchmarks.language.shapes import Shape
from benchmarks.models import relative_error

_CHECKED = np.arange(7, 27)[None]  # tokens, of which the last is fed alone
_REPEATS = 5
_PROGRAM = """if True:
    import sys, time, anygpu
    folder, device, prompt, count = sys.argv[1:]
    model = anygpu.LanguageModel(folder, device, fallback=False)
    print(*[time.time() for _ in model.stream(list(range(int(prompt))), max_tokens=int(count))])"""


def write_reference(shape: Shape, folder: Path) -> None:
    import onnxruntime

    session = onnxruntime.InferenceSession(
        folder / "model.onnx", providers=["CPUExecutionProvider"]
    )
    empty = np.zeros((1, shape.key_heads, 0, shape.depth), np.float16)
    inputs = {x.name: empty for x in session.get_inputs()}
    inputs |= {"input_ids": _CHECKED, "attention_mask": np.ones_like(_CHECKED)}
    np.save(folder / "logits.npy", session.run(["logits"], inputs)[0][0, -2:])


def in_a_new_process(folder: Path, device: str, prompt: int, count: int) -> list[float]:
    """The seconds from its start to each token."""
    start = time.time()
    command = [sys.executable, "-c", _PROGRAM, *map(str, (folder, device, prompt, count))]
    return [float(word) - start for word in subprocess.check_output(command).split()]


class Timed:
    def __init__(self, shape: Shape, folder: Path, device: anygpu.Device) -> None:
        self._shape, self._folder, self._random = shape, folder, np.random.default_rng(0)
        self.model = anygpu.LanguageModel(folder, device, fallback=False)

    def error(self) -> float:
        """Of the logits after a prompt, and after one more token."""
        cache = KeyValueCache(self.model._decoder)
        logits = [cache.read(x, 0).numpy()[0] for x in (_CHECKED[:, :-1], _CHECKED)]
        return max(map(relative_error, logits, np.load(self._folder / "logits.npy")))

    def arrivals(self, prompt: int, count: int, **settings: Any) -> list[float]:
        """When each token came. The prompt is new, so that no cache holds its start."""
        tokens = self._random.integers(0, self._shape.vocabulary, prompt).tolist()
        start = time.perf_counter()
        pieces = self.model.stream(tokens, max_tokens=count, **settings)
        return [time.perf_counter() - start for _ in pieces]

    def compile(self, prompt: int, count: int, **settings: Any) -> None:
        with waiting_for_the_best():
            self.arrivals(prompt, count, **settings)

    def reading(self, prompt: int) -> float:
        """Tokens a second."""
        return prompt / statistics.median(self.arrivals(prompt, 1)[0] for _ in range(_REPEATS))

    def generating(self, context: int, count: int, **settings: Any) -> float:
        """Tokens a second, with all pauses."""
        runs = (self.arrivals(max(context, 1), count + 1, **settings) for _ in range(_REPEATS))
        return count / statistics.median(times[-1] - times[0] for times in runs)

    def memory(self, tokens: int) -> float:
        """The device's, over the bytes of the weights and of a cache of that many tokens."""
        needed = (self._folder / "model.data").stat().st_size + self._shape.cache_bytes(tokens)
        return self.model.device.memory_used / needed
