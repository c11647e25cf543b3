"""What the provider has done in this process, for `anygpu exec` to report."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Tally:
    sessions: int = 0  # that have run
    devices: set[str] = field(default_factory=set)
    nodes: int = 0  # that the provider took
    declined: Counter[str] = field(default_factory=Counter)  # nodes left to others, by operator
    runs: int = 0  # of groups of nodes
    dispatches: int = 0


TALLY = Tally()
