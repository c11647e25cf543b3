"""Work on the way into or out of a model, as a node that is traced and fused with the model's."""

from collections.abc import Callable, Hashable, Mapping, Sequence

from anygpu.ir.graph import Value
from anygpu.module.module import Key

_OWN = -1  # in a key, in place of a value's number


class Conversion:
    """Computes `results` from `inputs`, which are both by name.

    `settings` must describe all that the function depends on, since they name it in the cache. The
    function may leave a `note` of what it found out, which is kept with its module.
    """

    def __init__(
        self,
        label: str,
        settings: str,
        function: Callable[[Mapping[str, Value]], Sequence[Value]],
        inputs: Sequence[str],
        results: Sequence[str],
    ) -> None:
        self.label, self.name, self.function = label, f"{label} {settings}", function
        self.inputs: dict[str, Key] = {name: (f"{label} {name}", _OWN) for name in inputs}
        self.results: dict[str, Key] = {name: (f"{label} as {name}", _OWN) for name in results}
        self.dimensions: dict[Key, Sequence[Hashable]] = {}
        self.source: str | None = None  # the model's output that is its only input
        self.target: str | None = None  # the model's input that its only result becomes
        self.note: bytes | None = None

    @property
    def made(self) -> list[Key]:
        return list(self.results.values()) if self.target is None else [self.target]
