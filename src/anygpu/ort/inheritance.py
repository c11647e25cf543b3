"""What the user asked of interception, and the variables that take it to other processes."""

import dataclasses
import json
import os

from anygpu.ort.startup.sitecustomize import FOLDER, VARIABLE


@dataclasses.dataclass(frozen=True)
class Settings:
    all: bool = False
    defaults: dict[str, str] = dataclasses.field(default_factory=dict)  # of the provider's options
    tallies: str | None = None  # the folder where each process leaves its own

    @classmethod
    def decode(cls, text: str) -> "Settings":
        return cls(**json.loads(text))

    @classmethod
    def inherited(cls) -> "Settings":
        return cls.decode(os.environ.get(VARIABLE, "{}"))

    def encode(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    def variables(self) -> dict[str, str]:
        """What a Python needs in its environment to start intercepted."""
        path = os.environ.get("PYTHONPATH")
        others = [x for x in path.split(os.pathsep) if x != FOLDER] if path else []
        return {VARIABLE: self.encode(), "PYTHONPATH": os.pathsep.join([FOLDER, *others])}
