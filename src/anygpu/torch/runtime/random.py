"""The device's random numbers: each operator gets the next key of a seeded sequence."""

import secrets
import threading

import torch
from torch import Tensor

from anygpu.errors import InputError

_MASK = 2**64 - 1
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def _scrambled(x: int) -> int:
    """The finaliser of SplitMix64 (Steele et al., 2014), so that near seeds share no keys."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


class Keys:
    """The device's default generator, with the methods of `torch.Generator`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seed, self._drawn = torch.initial_seed(), 0

    def manual_seed(self, seed: int) -> None:
        with self._lock:
            self._seed, self._drawn = int(seed) & _MASK, 0

    def seed(self) -> int:
        self.manual_seed(seed := secrets.randbits(63))
        return seed

    def initial_seed(self) -> int:
        return self._seed

    def get_state(self) -> Tensor:
        with self._lock:
            data = self._seed.to_bytes(8, "little") + self._drawn.to_bytes(8, "little")
        return torch.tensor(list(data), dtype=torch.uint8, device="cpu")

    def set_state(self, state: Tensor) -> None:
        if state.dtype != torch.uint8 or state.shape != (16,):
            raise InputError(
                f"the random state is uint8[16], but got {state.dtype}{list(state.shape)}"
            )
        data = bytes(state.tolist())
        with self._lock:
            self._seed, self._drawn = (int.from_bytes(x, "little") for x in (data[:8], data[8:]))

    def draw(self, generator: torch.Generator | None) -> int:
        """64 bits. A generator of the CPU gives them if the caller passed one."""
        if generator is not None:
            bits = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
            return _scrambled(int(bits))
        with self._lock:
            self._drawn += 1
            return _scrambled(_scrambled(self._seed) + self._drawn * _GOLDEN_RATIO & _MASK)


KEYS = Keys()
