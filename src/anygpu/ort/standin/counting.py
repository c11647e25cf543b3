"""Saves this process's tally whenever it may have changed, for `anygpu exec --report`."""

import atexit
import functools
from collections.abc import Callable
from typing import Any

from anygpu.ort.tally import TallyFile

_WORK = (
    "_create_inference_session",
    "run",
    "run_with_iobinding",
    "run_with_ort_values",
    "run_with_ortvaluevector",
)


def patch(classes: Any, folder: str) -> None:
    file = TallyFile(folder)
    atexit.register(file.save)  # for `run_async`, whose work is done after it returns

    def saving(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            try:
                return method(*arguments, **keywords)
            finally:
                file.save()

        return call

    for name in _WORK:
        setattr(classes.InferenceSession, name, saving(getattr(classes.InferenceSession, name)))
