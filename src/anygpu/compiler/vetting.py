"""Builds a plan's pipelines, and has other kernels chosen where the device objects to them."""

import json
import math
import threading
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from anygpu import threads
from anygpu.backends import cache, precompiled
from anygpu.backends.base import Backend, Pipeline, Refusal, Shader
from anygpu.compiler.schedule import Schedule
from anygpu.kernels.registry import Implementation, Variant

if TYPE_CHECKING:
    from anygpu.compiler.lower import Lowering

# Gives those of the meta-commands' variants that the device gets wrong.
WrongVariants: TypeAlias = Callable[[Collection[Variant]], Collection[Variant]]


def _key_of(shader: Shader) -> str:
    return cache.key_of(precompiled.key_of(shader.source), shader.constants, shader.subgroup)


class Vetting:
    """What the driver has had against a shader lasts in the disk cache, as a penalty."""

    def __init__(self, backend: Backend, version: str) -> None:
        self._backend, self._lock = backend, threading.Lock()
        self._key = cache.key_of("penalties", backend.info, version)
        self._penalties = self._stored()

    def _stored(self) -> dict[str, float]:
        return dict(json.loads(cache.load("verdicts", self._key) or b"{}"))

    def penalty(self, shader: Shader) -> float:
        return self._penalties.get(_key_of(shader), 0) if self._penalties else 0

    def _penalty_of(self, pipeline: Pipeline | Refusal) -> float:
        if isinstance(pipeline, Refusal):
            return math.inf
        usage = self._backend.usage(pipeline)
        return usage.spills + usage.is_starved

    def _learns_from(self, built: Mapping[Shader, Pipeline | Refusal]) -> bool:
        found = {
            _key_of(shader): penalty
            for shader, pipeline in built.items()
            if (penalty := self._penalty_of(pipeline))
        }
        if not found:
            return False
        with self._lock:
            if not found.items() <= self._penalties.items():
                self._penalties = {**self._stored(), **self._penalties, **found}
                cache.store("verdicts", self._key, json.dumps(self._penalties).encode())
        return True

    def schedule(
        self, lowering: "Lowering", wrong_variants: WrongVariants
    ) -> tuple[Schedule, Mapping[Shader, Pipeline]]:
        """Each round builds the pipelines that are new, while their kernels are tested."""
        lowering.penalty = self.penalty
        built: dict[Shader, Pipeline | Refusal] = {}
        while True:
            levels = lowering.levels()
            # The sizes of an empty tensor would be constants that a compiler refuses to divide by.
            shaders = (x.shader for level in levels for x, _, _ in level if x.groups != 0)
            missing = [shader for shader in dict.fromkeys(shaders) if shader not in built]
            tested = [lowering.variants] if lowering.variants else []
            with threads.in_parallel(wrong_variants, tested) as verdicts:
                new = dict(zip(missing, self._backend.pipelines(missing), strict=True))
                wrong = next(verdicts, ())
            built |= new
            lowering.wrong.update(wrong)
            if not self._learns_from(new) and not wrong:
                return lowering.schedule(levels), built


class Target(NamedTuple):
    """A device, with what has been found out about it."""

    backend: Backend
    vetting: Vetting
    trusts: Callable[[Implementation], bool] = lambda _: False
    wrong: WrongVariants = lambda _: ()
