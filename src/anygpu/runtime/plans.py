"""Finds a function's plan for the sizes at hand, and asks the compiler only for what is missing."""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from anygpu.backends.base import Buffer, Pipeline, Refusal, Shader
from anygpu.errors import Error
from anygpu.module.expressions import Bindings
from anygpu.module.function import Files, Function
from anygpu.module.plan import Check, Layout, Plan
from anygpu.runtime.plan import LoadedPlan
from anygpu.runtime.queue import Queue
from anygpu.runtime.weights import load_weights

if TYPE_CHECKING:
    from anygpu.compiler.compilation import Compilation
    from anygpu.compiler.widening import Widening

_MOST_PLANS = 256  # a kernel may need one for each size
_MOST_PRELOADED = 12

_waits = ContextVar("waits_for_the_best", default=False)

T = TypeVar("T")


@contextlib.contextmanager
def waiting_for_the_best() -> Iterator[None]:
    """Runs in this block take no general plan."""
    token = _waits.set(True)
    try:
        yield
    finally:
        _waits.reset(token)


class Stale(Exception):
    """A module from the cache is not what the compiler makes of the model now."""


class Owner(NamedTuple):
    """What a session lends the programs of its module."""

    files: Files | None = None
    changed: Callable[[], None] = lambda: None  # a function has grown, and is to be stored
    defer: Callable[[Callable[[], None]], object] | None = None  # starts work in the background


def _explain(compilation: Callable[[], "Compilation"], check: Check) -> str:
    """What a caller has recorded cannot be repeated here, but the next recording learns."""
    if check.overflow is not None and compilation().widening.learn_from_overflow(check.overflow):
        return f"{check.message}. Dispatch or prepare it again: it is now kept in float32"
    return check.message


class Plans:
    """Holds a function's weights and pipelines on a device. `compile` is called at most once."""

    def __init__(
        self, queue: Queue, function: Function, compile: Callable[[], "Compilation"], owner: Owner
    ) -> None:
        self.queue, self.function, self._owner = queue, function, owner
        self._compile = functools.cache(compile)
        self._compiled: Function | None = None  # as the compiler last had it
        self._reading: AbstractContextManager[None] = owner.files or contextlib.nullcontext()
        self._lock = threading.RLock()  # guards compiling, not running
        self._loaded: dict[Plan, LoadedPlan] = {}
        self._defer, self._is_improving = owner.defer, False
        self.weights: dict[str, Buffer] = {}  # runs in flight may still read those of old plans
        self._loading = threading.Lock()  # guards loading the module's plans
        self._pipelines: dict[Plan, list[Pipeline | Refusal]] = {}
        if self._defer is not None and function.plans:
            self._defer(self._preload)
        self._load_weights()

    def _pipelines_of(self, plan: Plan) -> list[Pipeline | Refusal]:
        with self._loading:
            if plan not in self._pipelines:
                self._pipelines[plan] = self.queue.backend.pipelines(plan.shaders.items)
            return self._pipelines[plan]

    def _preload(self) -> None:
        """While the weights are uploaded, and so that no later size waits for its pipelines."""
        with contextlib.suppress(Error):  # the run that needs them will say so
            for plan in self.function.plans[:_MOST_PRELOADED]:
                self._pipelines_of(plan)

    def _load_weights(self) -> None:
        with self._reading:
            self.weights = self.weights | load_weights(
                self.queue, self.function, self._owner.files, self._computed
            )

    def _computed(self, key: str) -> object:
        weights = self._compile().weights
        if key not in weights.weights:
            raise Stale
        return weights.computed(key)

    def compilation(self) -> "Compilation":
        """With all that it has learnt of overflows, which may have ended the plans so far."""
        with self._lock, self._reading:
            compilation = self._compile()
            compilation.refresh()
            old, new = self.function, compilation.function
            if old.signature.inputs != new.signature.inputs:
                raise Stale
            if new.smallest and not old.smallest:  # the next process may have ordinary inputs
                old = self.function = copy.copy(old)
            has_widened = self._compiled not in (None, new) or old.overflows != new.overflows
            self._compiled = new
            if has_widened or old.weights.keys() != new.weights.keys():
                old.plans, self._loaded, self._pipelines = (), {}, {}
                old.weights, old.packers, old.overflows = new.weights, new.packers, new.overflows
                self._load_weights()
            compilation.weights.forget_bytes()
            old.smallest, old.has_outgrown_an_output = new.smallest, new.has_outgrown_an_output
            return compilation

    def learn(self, lesson: Callable[["Widening"], T]) -> T:
        """Tell the compiler of values that float16 cannot hold."""
        with self._lock, self._reading:
            result = lesson(self.compilation().widening)
            self.compilation()
        self._owner.changed()
        return result

    def forget(self) -> None:
        """Later runs choose their kernels again."""
        with self._lock:
            self.function.plans, self._loaded, self._pipelines = (), {}, {}

    def load(self, plan: Plan, pipelines: Mapping[Shader, Pipeline]) -> LoadedPlan:
        explain = functools.partial(_explain, self._compile)
        return LoadedPlan(self.queue.backend, plan, pipelines, self.weights, explain)

    def find(self, bindings: Bindings, layouts: tuple[Layout, ...]) -> tuple[LoadedPlan, bool]:
        """Also says whether it is the best. If not, that is being compiled in the background."""
        if self._compiled and (known := self._compile()).optimised is not known.widening.optimised:
            self.compilation()
        general = None
        for plan in self.function.plans:
            if plan.layouts == layouts and plan.required.hold(bindings):
                if not plan.preferred.hold(bindings):
                    general = general or plan
                elif loaded := self._loaded.get(plan) or self._from_module(plan):
                    return loaded, True
        serves = general is not None and self._improves(bindings, layouts)
        if (
            general
            and serves
            and (loaded := self._loaded.get(general) or self._from_module(general))
        ):
            return loaded, False
        return self._compile_plan(bindings, layouts), True

    def _from_module(self, plan: Plan) -> LoadedPlan | None:
        shaders = plan.shaders.items
        pipelines = dict(zip(shaders, self._pipelines_of(plan), strict=True))
        if any(isinstance(x, Refusal) for x in pipelines.values()):
            self.function.plans = tuple(x for x in self.function.plans if x is not plan)
            return None
        return self._loaded.setdefault(plan, self.load(plan, pipelines))

    def _improves(self, bindings: Bindings, layouts: tuple[Layout, ...]) -> bool:
        """Whether the best plan is left to the background. After a failure there, none is."""

        def improve() -> None:
            try:
                self._compile_plan(bindings, layouts)
            except Exception:
                self._defer = None
            finally:
                self._is_improving = False

        if (defer := self._defer) is None or _waits.get():
            return False
        if not self._is_improving:
            self._is_improving = True
            defer(improve)
        return True

    def _compile_plan(self, bindings: Bindings, layouts: tuple[Layout, ...]) -> LoadedPlan:
        with self._lock:
            compilation = self.compilation()
            for plan, loaded in list(self._loaded.items()):  # another thread may have been first
                fits = plan.layouts == layouts and plan.required.hold(bindings)
                if fits and plan.preferred.hold(bindings):
                    return loaded
            with self._reading:
                lowering = compilation.lowering(bindings, layouts, self.queue.tuned.known)
                plan, pipelines, _ = compilation.plan(lowering, layouts)
            loaded = self.load(plan, pipelines)
            plans = (plan, *self.function.plans)[:_MOST_PLANS]
            self._loaded = {x: y for x, y in self._loaded.copy().items() if x in plans}
            self._loaded[plan], self.function.plans = loaded, plans
        self._owner.changed()
        return loaded
