"""Serving a program that asks ONNX Runtime for DirectML, without changing the program."""

import dataclasses
import json
import os

from anygpu.startup.sitecustomize import FOLDER, VARIABLE, watch


@dataclasses.dataclass(frozen=True)
class InterceptSettings:
    """What the user asked for, and the variables that take it to other processes."""

    all: bool = False
    defaults: dict[str, str] = dataclasses.field(default_factory=dict)  # of the provider's options
    tallies: str | None = None  # the folder where each process leaves its own

    @classmethod
    def decode(cls, text: str) -> "InterceptSettings":
        return cls(**json.loads(text))

    @classmethod
    def inherited(cls) -> "InterceptSettings":
        return cls.decode(os.environ.get(VARIABLE, "{}"))

    def encode(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    def variables(self) -> dict[str, str]:
        """What a Python needs in its environment to start intercepted."""
        path = os.environ.get("PYTHONPATH")
        others = [x for x in path.split(os.pathsep) if x != FOLDER] if path else []
        return {VARIABLE: self.encode(), "PYTHONPATH": os.pathsep.join([FOLDER, *others])}


def intercept(all: bool = False) -> None:
    """Offer `DmlExecutionProvider` from now on, and run the sessions that ask for it.

    With `all`, also run the sessions that ask only for the CPU or CUDA, or for nothing. This may
    come before or after importing `onnxruntime`, and Python processes started later inherit it.
    Sessions that exist stay as they are. A later call can add `all`, but cannot take it away.
    """
    settings = InterceptSettings.inherited()
    settings = dataclasses.replace(settings, all=settings.all or bool(all))
    os.environ.update(settings.variables())
    watch(settings.encode())
