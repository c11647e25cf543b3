"""What a run did."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from anygpu.backends.base import Shader
from anygpu.compiler.plan import DispatchInfo
from anygpu.ir.sizes import Bindings
from anygpu.runtime.program import Data, Program


@dataclass(frozen=True)
class Fallback:
    """A node that ran on the CPU."""

    node: str
    op: str
    reason: str


@dataclass(frozen=True)
class Report:
    """Describes a session's last run."""

    device: str
    fallbacks: list[Fallback]
    dispatches: list[DispatchInfo]
    compilations: int  # shaders that the session has had to compile or load so far


@dataclass
class Log:
    """Filled in as a run goes, at little cost."""

    device: str
    fallbacks: dict[Fallback, None] = field(default_factory=dict)
    dispatches: list[tuple[DispatchInfo, ...]] = field(default_factory=list)
    shaders: set[frozenset[Shader]] = field(default_factory=set)
    # Called before each program's outputs are passed on, with its inputs and further sizes.
    watch: Callable[[Program, Mapping[str, Data], Bindings], None] | None = None
