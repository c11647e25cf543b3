"""Prints functions: their plans, their shaders and their weights."""

import hashlib
import zlib
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from anygpu.backends.base import Shader
from anygpu.errors import UnsupportedError
from anygpu.export import literals
from anygpu.export.literals import Source
from anygpu.export.planning import Planned
from anygpu.export.shaders import Compiler
from anygpu.export.sizes import SizePrinter
from anygpu.export.weights import WeightsFile, checksum
from anygpu.ir.dtypes import Array
from anygpu.module.function import Function
from anygpu.module.plan import MOST_ELEMENTS, Entry, Plan
from anygpu.runtime.queue import as_bytes

_ARGUMENT, _WEIGHT, _REGION, _STATUS = _SLOT_KINDS = range(4)
_LONGEST_MESSAGE = 600


def key_of(*parts: object) -> str:
    return f"0x{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}u"


def message(text: str) -> str:
    return literals.string(text[:_LONGEST_MESSAGE])


class _Table(dict[Hashable, int]):
    """One of the model's lists, in which equal items are one."""

    def index(self, item: Any) -> int:
        return self.setdefault(literals.item(item), len(self))


class Needs:
    """What a profile loads before it runs some functions, in the order of loading."""

    def __init__(self, shader_model: str | None) -> None:
        self.shader_model = shader_model
        self.weights: dict[int, None] = {}
        self.shaders: dict[int, None] = {}
        self.packer_shaders: dict[int, None] = {}


class FunctionPrinter:
    def __init__(self, source: Source, compiler: Compiler) -> None:
        self._source, self._compiler = source, compiler
        self.sizes, self.file = SizePrinter(source), WeightsFile()
        self.shaders, self.sources, self.weights = _Table(), _Table(), _Table()
        self.most_arguments = 0
        self._blobs: dict[bytes, str] = {}
        self._digests: dict[bytes, int] = {}  # the source that has each
        self._known: dict[tuple[str, int], int] = {}  # the sources of weights

    def blob(self, data: bytes) -> str:
        if data not in self._blobs:
            packed = zlib.compress(data, 9, -zlib.MAX_WBITS)
            words = np.frombuffer(packed + bytes(-len(packed) % 4), "<u4").tolist()
            listed = self._source.indices(map(hex, words))
            self._blobs[data] = self._source.pointer("agpu_blob", (len(data), listed))
        return self._blobs[data]

    def _bytes(self, data: Array, is_private: bool) -> int:
        digest = hashlib.sha256(data.data).digest()
        if digest not in self._digests:
            place = self.file.add(data, digest) if is_private else 0
            blob = "NULL" if is_private else self.blob(data.tobytes())
            sums = tuple(f"{x}u" for x in checksum(data))
            self._digests[digest] = self.sources.index((place, data.size, sums, blob))
        return self._digests[digest]

    def constant(self, array: Array, is_private: bool) -> int:
        """Its number among the weights."""
        data = as_bytes(np.ascontiguousarray(array))
        return self.weights.index(
            (data.size, self._source.indices([self._bytes(data, is_private)]), "NULL")
        )

    def _shader(self, shader: Shader, model: str | None) -> int:
        code = self._compiler.code(shader, model).result()
        constants = () if model else [x % 2**32 for x in shader.constants]
        key = key_of(hashlib.sha256(code).digest(), shader.constants, shader.subgroup)
        return self.shaders.index(
            (key, self.blob(code), self._source.indices(constants), shader.subgroup)
        )

    def _weights(self, function: Function, planned: Planned, needs: Needs) -> dict[str, int]:
        """Only those that a plan reads."""
        numbers, packers = dict[str, int](), dict[str, str]()
        for key in dict.fromkeys(key for plan in function.plans for key in plan.weights):
            weight = function.weights[key]
            if weight.packer and weight.packer not in packers:
                packer = function.packers[weight.packer]
                packers[weight.packer] = self._function(
                    packer, planned, {}, needs, needs.packer_shaders
                )
            sources = []
            for number, data in enumerate(planned.sources[key]):
                if (key, number) not in self._known:
                    self._known[key, number] = self._bytes(data, key in planned.private)
                sources.append(self._known[key, number])
            item = (
                weight.size,
                self._source.indices(sources),
                packers.get(f"{weight.packer}", "NULL"),
            )
            needs.weights[numbers.setdefault(key, self.weights.index(item))] = None
        return numbers

    def _plan(
        self,
        plan: Plan,
        symbols: Mapping[str, int],
        weights: Mapping[str, int],
        shaders: list[int],
        inputs: int,
    ) -> Any:
        source, (sizes, at) = self._source, self.sizes.sizes(plan.sizes, symbols)
        kinds: list[tuple[int, Iterable[int]]] = [
            (_REGION, range(len(plan.regions))),
            (_WEIGHT, (weights[key] for key in plan.weights)),
            (_ARGUMENT, range(plan.arguments)),
            (_STATUS, [0]),
        ]
        table = [at[place] for place in plan.parameters]
        table += [index * len(_SLOT_KINDS) + kind for kind, listed in kinds for index in listed]
        entries: list[Entry] = []
        dispatches = []
        for x in plan.dispatches:
            if len(x.groups) > 1:
                raise UnsupportedError(
                    f"{x.info.kernel} is a custom kernel, which cannot be exported"
                )
            if x.shader is not None:
                entries += (*x.slots, *x.parameters)
                counts = len(x.slots), len(x.parameters)
                dispatches.append(
                    (shaders[x.shader], x.level, at[x.groups[0]], at[x.cost], *counts)
                )

        exact = (x for entry, x in enumerate(plan.parameters) if entry not in plan.wrapping)
        varying = {*plan.sizes.symbols.values(), *(step[-1] for step in plan.sizes.steps)}
        limits = dict.fromkeys(exact, 2**31 - 1) | dict.fromkeys(plan.counts, MOST_ELEMENTS)
        required, preferred = (
            self.sizes.sizes(x.sizes, symbols, x.tests)[0] for x in (plan.required, plan.preferred)
        )
        return {
            "required": required,
            "preferred": preferred,
            "sizes": sizes,
            "limits": source.numbers(
                x for k, most in limits.items() if k in varying for x in (at[k], most)
            ),
            "regions": source.indices(
                at[x] for pair in zip(plan.regions, plan.extents, strict=True) for x in pair
            ),
            "scratch": at[plan.scratch],
            "reads_outputs": any(number >= inputs for number in plan.read),
            "shaders": source.indices(dict.fromkeys(shaders)),
            "entries": source.indices(table[entry] for entry in entries),
            "dispatches": source.array("agpu_dispatch", dispatches),
            "checks": source.array(
                "agpu_check", ((message(x.message), x.overflow is not None) for x in plan.checks)
            ),
        }

    def _function(
        self,
        function: Function,
        planned: Planned,
        symbols: Mapping[str, int],
        needs: Needs,
        used: dict[int, None],
    ) -> str:
        weights, plans = self._weights(function, planned, needs), []
        for plan in function.plans:
            shaders = [self._shader(x, needs.shader_model) for x in plan.shaders.items]
            used |= dict.fromkeys(shaders)
            self.most_arguments = max(self.most_arguments, plan.arguments)
            plans.append(
                self._plan(plan, symbols, weights, shaders, len(function.signature.inputs))
            )
        return self._source.pointer("agpu_function", self._source.array("agpu_plan", plans))

    def function(self, planned: Planned, symbols: Mapping[str, int], needs: Needs) -> str:
        return self._function(planned.function, planned, symbols, needs, needs.shaders)
