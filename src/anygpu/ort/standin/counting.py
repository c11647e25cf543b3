"""Saves this process's tally whenever it may have changed, for `anygpu exec --report`."""

import atexit
import functools
from collections.abc import Callable, Iterable
from typing import Any

from anygpu.ort.tally import TallyFile

_WORK = (
    "_create_inference_session",
    "run",
    "run_with_iobinding",
    "run_with_ort_values",
    "run_with_ortvaluevector",
)


@functools.cache
def _file(folder: str) -> TallyFile:
    atexit.register((file := TallyFile(folder)).save)  # for `run_async`, which returns at once
    return file


def save_after(kind: type, names: Iterable[str], folder: str) -> None:
    file = _file(folder)

    def saving(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            try:
                return method(*arguments, **keywords)
            finally:
                file.save()

        return call

    for name in names:
        setattr(kind, name, saving(getattr(kind, name)))


def patch(classes: Any, folder: str) -> None:
    save_after(classes.InferenceSession, _WORK, folder)
