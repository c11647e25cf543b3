"""What a run did."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from anygpu.activity import Progress
from anygpu.backends.base import Shader
from anygpu.module.expressions import Bindings
from anygpu.module.module import Key
from anygpu.module.plan import DispatchInfo
from anygpu.runtime.memory.tensor import Tensor
from anygpu.runtime.program import Data, Program

if TYPE_CHECKING:
    from anygpu.session.queued import Queued
    from anygpu.session.stages import LoadedStage

_MOST_LISTED = 8
_MOST_PLANS = 256

# Called after each program has run, with its inputs and further sizes.
Watch = Callable[[Program, Mapping[str, Data], Bindings], None]


@dataclass(frozen=True)
class Fallback:
    """A node that ran on the CPU."""

    node: str
    op: str
    reason: str


@dataclass(frozen=True)
class Report:
    """Describes a session's last run.

    Attributes:
        device: Such as `vulkan:0`, `cpu` or `npu`.
        fallbacks: The nodes that ran on the CPU, each with `node`, `op` and `reason`.
        dispatches: Each with its `kernel`, `metacommand`, and the model's `nodes` that it computed.
        compilations: How many shaders the session has compiled or loaded so far.
    """

    device: str
    fallbacks: list[Fallback]
    dispatches: list[DispatchInfo]
    compilations: int


@dataclass
class Log:
    """Goes along with a run, and is filled in at little cost."""

    device: str
    # Results to leave on the device, each in the tensor given or else in a new one.
    targets: Mapping[Key, Tensor | None] = field(default_factory=dict)
    fallbacks: dict[Fallback, None] = field(default_factory=dict)
    dispatches: list[tuple[DispatchInfo, ...]] = field(default_factory=list)
    shaders: set[frozenset[Shader]] = field(default_factory=set)
    assumptions: list[str] = field(default_factory=list)
    progress: Progress | None = None  # counts pictures and tiles
    stage: "LoadedStage | None" = None  # if one made up the whole run
    coming: int = 0  # entries that the next runs are known to append to each cache
    watch: Watch | None = None
    queued: "Queued | None" = None  # takes the last stage, which is then not waited for


class ShaderCount:
    """The distinct shaders of many runs. It lets their sources go, which new sizes can pile up."""

    def __init__(self) -> None:
        self._hashes: set[int] = set()
        self.counted: set[frozenset[Shader]] = set()

    def add(self, log: Log) -> None:
        self._hashes.update([hash(shader) for plan in log.shaders for shader in plan])
        kept = self.counted if len(self.counted) < _MOST_PLANS else set()
        self.counted = kept | log.shaders

    def __len__(self) -> int:
        return len(self._hashes)


def listed(names: Iterable[str], separator: str = ", ") -> str:
    """Each once, or the first few and how many more."""
    distinct = list(dict.fromkeys(names))
    more = [f"and {len(distinct) - _MOST_LISTED} more"] if len(distinct) > _MOST_LISTED else []
    return separator.join([*distinct[:_MOST_LISTED], *more])


def explain(fallbacks: list[Fallback]) -> str:
    by_reason: dict[str, list[Fallback]] = {}
    for fallback in fallbacks:
        by_reason.setdefault(fallback.reason, []).append(fallback)
    causes = [f"{listed(x.op for x in nodes)}: {reason}" for reason, nodes in by_reason.items()]
    count = (
        f"{len(fallbacks)} nodes run" if len(fallbacks) > 1 else f"node {fallbacks[0].node!r} runs"
    )
    return f"{count} on the CPU ({listed(causes, '; ')})"
