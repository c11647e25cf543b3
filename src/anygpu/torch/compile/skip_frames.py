"""Keeps `torch.compile` out of the device's own code.

At a graph break an operator runs eagerly, and PyTorch would take its kernel, which is Python, for
more of the user's program. A wrapper that disables it would cost every call a microsecond.
"""

import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType

from torch._C._dynamo import eval_frame


def _codes(things: Iterable[object], module: str) -> Iterator[CodeType]:
    for thing in things:
        if isinstance(thing, CodeType):
            yield thing
            yield from _codes(thing.co_consts, module)
        elif inspect.isfunction(thing) and thing.__globals__["__name__"] == module:
            yield from _codes([thing.__code__], module)
        elif isinstance(thing, staticmethod):
            yield from _codes([inspect.unwrap(thing.__func__)], module)
        elif isinstance(thing, type) and thing.__module__ == module:
            yield from _codes(vars(thing).values(), module)


def skip_package(package: str) -> None:
    """Every function of its loaded modules, and all that they call."""
    skip = eval_frame._FrameAction.SKIP
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{package}."):
            for code in _codes(vars(module).values(), name):
                eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))
