"""Makes a run read its bound inputs as they are then, as it does on the CPU.

ONNX Runtime copies an input as it is bound, if its nodes are on another device. A program cannot
know which of its nodes we take, so each run binds the inputs again.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from anygpu.ort.standin.choice import OURS

_Call = tuple[Callable[..., None], tuple[Any, ...], dict[str, Any]]


def patch(classes: Any) -> None:
    binding, session = classes.IOBinding, classes.Session
    clear, run = binding.clear_binding_inputs, session.run_with_iobinding

    @functools.wraps(clear)
    def clear_inputs(self: Any) -> None:
        clear(self)
        _calls_of(self).clear()

    @functools.wraps(run)
    def run_with_current_inputs(self: Any, iobinding: Any, *rest: Any, **named: Any) -> None:
        if OURS in self._sess.get_providers():
            for name, (bind, arguments, keywords) in _calls_of(iobinding).items():
                bind(iobinding, name, *arguments, **keywords)
        run(self, iobinding, *rest, **named)

    binding.bind_cpu_input = _remembered(binding.bind_cpu_input, _is_used_in_place)
    binding.bind_input = _remembered(binding.bind_input)
    binding.bind_ortvalue_input = _remembered(binding.bind_ortvalue_input)
    binding.clear_binding_inputs = clear_inputs
    session.run_with_iobinding = run_with_current_inputs


def _calls_of(binding: Any) -> dict[str, _Call]:
    calls: dict[str, _Call] = vars(binding).setdefault("_anygpu_calls", {})
    return calls


def _is_used_in_place(arr_on_cpu: Any) -> bool:
    """The CPU, too, copies any other as it is bound."""
    is_numbers = isinstance(arr_on_cpu, np.ndarray) and arr_on_cpu.dtype.kind not in "OSU"
    return is_numbers and arr_on_cpu.flags.c_contiguous


def _remembered(
    bind: Callable[..., None], is_shared: Callable[..., bool] | None = None
) -> Callable[..., None]:
    @functools.wraps(bind)
    def bind_and_remember(self: Any, name: str, *rest: Any, **named: Any) -> None:
        bind(self, name, *rest, **named)
        if is_shared is None or is_shared(*rest, **named):
            # A shape may be a list that the program goes on to use for its next input.
            arguments = tuple(map(_frozen, rest))
            _calls_of(self)[name] = bind, arguments, {key: _frozen(x) for key, x in named.items()}
        else:
            _calls_of(self).pop(name, None)

    return bind_and_remember


def _frozen(argument: Any) -> Any:
    return list(argument) if isinstance(argument, list) else argument
