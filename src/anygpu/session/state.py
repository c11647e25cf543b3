"""`State`: what a model carries from one run to the next."""

import copy
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from anygpu.errors import DeviceLostError, InputError
from anygpu.onnx.model import Model
from anygpu.onnx.tasks import Key
from anygpu.onnx.trace import as_array
from anygpu.runtime.device import Device
from anygpu.runtime.tensor import Tensor
from anygpu.session.caches import duplicates
from anygpu.session.steady import Steady


class Shortcut(NamedTuple):
    """How to repeat the last run, for the same runner and the same names."""

    runner: Callable[[], object]  # a weak reference
    inputs: frozenset[str]
    outputs: Mapping[str, Key]
    steady: Steady


class Held(NamedTuple):
    """It is replaced as a whole, so a run that is interrupted changes all or nothing."""

    device: Device | None
    values: Callable[[], Mapping[str, Any]]  # by input
    shortcut: Shortcut | None = None


class State:
    """Values that stay on the device between runs, such as a key-value cache or an RNN's state.

    `carried` maps the name of an output to that of the input which it becomes in the next run.
    `Session.run` leaves those outputs out of its result, and needs those inputs only to start
    them, or to start them anew. A state serves one run at a time.
    """

    def __init__(self, carried: Mapping[str, str]) -> None:
        if not isinstance(carried, Mapping) or not all(
            isinstance(name, str) for pair in carried.items() for name in pair
        ):
            raise InputError(f"expected a dict from outputs' names to inputs', not {carried!r}")
        self._carried = dict(carried)
        inputs = list(carried.values())
        if twice := [name for name in inputs if inputs.count(name) > 1]:
            raise InputError(f"two outputs cannot both become the input {twice[0]!r}")
        self._lock = threading.Lock()
        self._held = Held(None, dict)

    __iter__ = None

    def __getitem__(self, name: str) -> Any:
        """A copy of a carried value, by the name of its input or of its output."""
        source = name if name in self._carried.values() else self._carried.get(name)
        if source is None:
            raise InputError(f"the state does not carry {name!r}; it carries {self._carried}")
        with self._free_lock():
            values = self._held.values()
            if source not in values:
                raise InputError(f"the state has no value for {name!r} before its first run")
            return copied(values[source])

    def fork(self) -> Self:
        """A state with the same values, which goes its own way. They are copied on the device."""
        with self._lock:
            device, values = self._held.device, self._held.values()
            if device is not None:
                _check_present(values, values)
                tensors = {name: x for name, x in values.items() if isinstance(x, Tensor)}
                others = {name: copied(x) for name, x in values.items() if name not in tensors}
                values = others | duplicates(device, tensors)
        fork = object.__new__(type(self))
        vars(fork).update(vars(self), _lock=threading.Lock(), _held=Held(device, dict(values).copy))
        return fork

    def __copy__(self) -> Self:
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        fork = memo[id(self)] = self.fork()
        for name in vars(fork).keys() - {"_lock", "_held"}:  # a subclass may have its own
            setattr(fork, name, copy.deepcopy(getattr(fork, name), memo))
        return fork

    def _free_lock(self) -> threading.Lock:
        """For `with`, since Ctrl-C can come between an `acquire` and its `try`."""
        if self._lock.locked():
            raise InputError("the state is in use by another thread; give each its own State")
        return self._lock

    def _drop_shortcut(self, runner: object) -> None:
        """Keep the values alone. A state that is in use is about to get another shortcut."""
        if self._lock.acquire(blocking=False):
            try:
                device, values, shortcut = self._held
                if shortcut is not None and shortcut.runner() in (runner, None):
                    self._held = Held(device, dict(values()).copy)
            finally:
                self._lock.release()

    def _keys(self, model: Model) -> dict[Key, Key]:
        """The model's input for each of its carried outputs."""
        graph = model.ir.graph
        outputs, inputs = ({x.name: x for x in side} for side in (graph.outputs, graph.inputs))
        for output, source in self._carried.items():
            for name, kind, known in ((output, "output", outputs), (source, "input", inputs)):
                if name not in known:
                    raise InputError(
                        f"the state carries {name!r}, which is not an {kind} of the model; "
                        f"its {kind}s are {list(known)}"
                    )
            given, taken = (model.infos[x].dtype for x in (outputs[output], inputs[source]))
            if given is not None and taken is not None and given != taken:
                raise InputError(
                    f"the state carries output {output!r}, which is {given}, "
                    f"to input {source!r}, which must be {taken}"
                )
        return {outputs[output]: inputs[source] for output, source in self._carried.items()}

    def _completed(self, inputs: Mapping[str, Any], device: Device) -> dict[str, Any]:
        """`inputs`, with the carried values that they leave out."""
        owner, values = self._held.device, self._held.values()
        wanted = [name for name in self._carried.values() if name not in inputs]
        if wanted and owner is None:
            raise InputError(f"input {wanted[0]!r} is missing: the state needs its first value")
        if owner is not None and owner.is_lost:
            _check_present(wanted, values)
        elif wanted and owner is not None and owner._queue is not device._queue:
            raise InputError(
                f"the state's values are on {owner}, and the session runs on another device, "
                f"{device}; to move them, pass `state[name]` for each carried input"
            )
        return {**inputs, **{name: values[name] for name in wanted}}


def _check_present(names: Iterable[str], values: Mapping[str, Any]) -> None:
    for name in names:
        if isinstance(values[name], Tensor) and values[name]._is_lost:
            raise DeviceLostError(
                f"the device was lost, and with it the state's value for {name!r}; "
                "give the carried inputs to start again"
            )


def copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return as_array(value)
    if isinstance(value, list):
        return [copied(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray | dict) else value
