"""`State`: what a model carries from one run to the next."""

import copy
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from anygpu.errors import DeviceLostError, InputError
from anygpu.module.interface import Interface
from anygpu.module.module import MISPLACED, Appending, Key
from anygpu.runtime.device.device import Device
from anygpu.runtime.gpu_program import BindGroup, GpuProgram
from anygpu.runtime.memory import tensor
from anygpu.runtime.memory.tensor import Tensor, as_array
from anygpu.runtime.program import NOTHING, Mismatch
from anygpu.session.caches import Cache, duplicates
from anygpu.session.report import Log
from anygpu.session.stages import LoadedStage


def can_bind(
    loaded: LoadedStage,
    before: Mapping[Key, Any],
    after: Mapping[str, Any],
    returned: Iterable[Key],
) -> bool:
    """Whether each carried value, by its input, has stayed on the device and kept its form."""
    stage = loaded.stage
    caches = sum(isinstance(x, Cache) for x in after.values())
    return (
        (stage.appending is not None or isinstance(loaded.program, GpuProgram))
        and caches == (len(stage.appending.growths) if stage.appending else 0)
        and after.keys() == {stage.inputs[name] for name in stage.carries.values()}
        and set(returned) <= set(stage.outputs.values())
        and not any(known.key in after for known in stage.known)
        and all(
            isinstance(x, Cache) or (type(x) is Tensor and x.shape == before[key].shape)
            for key, x in after.items()
        )
    )


class BoundValues:
    """Carried values in bind groups of one stage, so that a run's cost does not grow with them.

    A cache is then only a length. Any other value has two tensors, which take turns as the input
    and the output, so that a run that fails leaves the input as it was.
    """

    def __init__(
        self,
        runner: object,
        loaded: LoadedStage,
        values: Mapping[str, Tensor],
        given: Collection[Key],
        returned: Sequence[Key],
    ) -> None:
        """`given` are the model's other inputs, and `returned` its other outputs."""
        self.runner, self.given, self._returned = weakref.ref(runner), frozenset(given), returned
        stage, self._stage = loaded.stage, loaded
        program, appending = loaded.growing() if stage.appending else (loaded.program, None)
        self._appending: Appending | None = appending
        assert isinstance(program, GpuProgram)
        self._program = program
        self._inputs = {name: key for name, key in stage.inputs.items() if key not in values}
        self._outputs = {name: key for name, key in stage.outputs.items() if key in returned}
        self._caches = {key: x for key, x in values.items() if isinstance(x, Cache)}

        first = {name: values[f"{stage.inputs[name]}"] for name in stage.carries.values()}
        first = {k: x.whole if isinstance(x, Cache) else x for k, x in first.items()}
        turning = {k: x for k, x in stage.carries.items() if stage.inputs[x] not in self._caches}
        second = first | {
            name: tensor.empty(program._queue, first[name].shape, first[name].dtype)
            for name in turning.values()
        }
        self._tensors = [first, second] if turning else [first]
        self._groups = [
            BindGroup(program, inputs, {name: outputs[source] for name, source in turning.items()})
            for inputs, outputs in zip(self._tensors, reversed(self._tensors), strict=True)
        ]
        alike = {x.growth.capacity: x for x in self._caches.values()}
        self._growths = [x.growth for x in alike.values()]
        # The turn and the lengths change together, or not at all.
        self._now = 0, [x.shape[x.growth.axis] for x in alike.values()]

    def run(self, data: dict[Key, Any], log: Log) -> dict[Any, Any]:
        """Raises Mismatch, before any work, if the values no longer fit."""
        turn, lengths = self._now
        known = self._stage.sizes(data)
        for growth, length in zip(self._growths, lengths, strict=True):
            size = growth.before
            if length != (known.setdefault(size, length) if isinstance(size, str) else size):
                raise Mismatch("a cache's length was taken to be another")
        inputs = {name: data[key] for name, key in self._inputs.items()}
        program, group, queued = self._program, self._groups[turn], log.queued
        if queued is not None and MISPLACED not in group.other_outputs:
            results, bindings = queued.submit(program, inputs, known, self._outputs, log, group)
            data |= results
        else:
            kept = [k for k, x in self._outputs.items() if x in log.targets] if log.targets else ()
            outcome = program.execute(inputs, NOTHING, kept, known, group)
            self._stage.pass_on(outcome, data, log)
            bindings = outcome.bindings
        sizes = self._appending.lengths.evaluate(bindings) if self._appending else []
        self._now = (turn + 1) % len(self._groups), [sizes[x.after] for x in self._growths]
        return {name: data[name] for name in self._returned}

    def values(self) -> dict[str, Tensor]:
        (turn, lengths), keys = self._now, self._stage.stage.inputs
        values = {f"{keys[name]}": x for name, x in self._tensors[turn].items()}
        known = {x.capacity: length for x, length in zip(self._growths, lengths, strict=True)}
        return values | {
            k: Cache(x.whole, x.growth, known[x.growth.capacity]) for k, x in self._caches.items()
        }


class Held(NamedTuple):
    """It is replaced as a whole, so a run that is interrupted changes all or nothing."""

    device: Device | None
    values: Callable[[], Mapping[str, Any]]  # by input
    bound: BoundValues | None = None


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
        """Return an independent state with the same values, which are copied on the device."""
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

    def _unbind(self, runner: object) -> None:
        """Keep the values alone. A state that is in use is about to be bound anew."""
        if self._lock.acquire(blocking=False):
            try:
                device, values, bound = self._held
                if bound is not None and bound.runner() in (runner, None):
                    self._held = Held(device, dict(values()).copy)
            finally:
                self._lock.release()

    def _check(self, model: Interface) -> None:
        outputs, inputs = {x.name: x for x in model.outputs}, model.inputs
        for output, source in self._carried.items():
            for name, kind, known in ((output, "output", outputs), (source, "input", inputs)):
                if name not in known:
                    raise InputError(
                        f"the state carries {name!r}, which is not an {kind} of the model; "
                        f"its {kind}s are {list(known)}"
                    )
            given, taken = outputs[output].dtype, inputs[source].dtype
            if given is not None and taken is not None and given != taken:
                raise InputError(
                    f"the state carries output {output!r}, which is {given}, "
                    f"to input {source!r}, which must be {taken}"
                )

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
