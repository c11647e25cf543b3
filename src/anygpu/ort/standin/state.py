"""What the patches share."""

import inspect
from dataclasses import dataclass, field, replace

from anygpu.ort.interception import InterceptSettings


@dataclass
class PatchState:
    settings: InterceptSettings = field(default_factory=InterceptSettings)
    patched: bool = False
    # What the program last called our memory. A value does not remember the name it was made by.
    memory_name: str = "dml"

    def adopt(self, encoded_settings: str) -> None:
        """`all` is never taken away."""
        settings = InterceptSettings.decode(encoded_settings)
        self.settings = replace(settings, all=settings.all or self.settings.all)


STATE = PatchState()


def called_by_anygpu() -> bool:
    """Whether the work in hand is our own, which must find ONNX Runtime as it is.

    The whole stack counts, since a program may have put wrappers of its own in between.
    """
    frame = inspect.currentframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("anygpu.") and not module.startswith(__package__):
            return True
        frame = frame.f_back
    return False
