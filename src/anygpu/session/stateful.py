"""Runs with a `State`, which supplies some inputs and keeps some outputs."""

import contextlib
import threading
from collections.abc import Mapping
from typing import Any

from anygpu.errors import DeviceLostError, InputError, OutOfMemoryError, UnsupportedError
from anygpu.images.inputs import Pictures
from anygpu.runtime.fence import Overflow
from anygpu.runtime.plans import Stale
from anygpu.runtime.program import Mismatch
from anygpu.session.caches import Cache
from anygpu.session.destinations import Destinations
from anygpu.session.feeds import Feeds
from anygpu.session.recovery import Supervisor
from anygpu.session.report import Log
from anygpu.session.runner import Request, Result
from anygpu.session.state import BoundValues, Held, State, can_bind, copied


def lock_of(state: State, feeds: Feeds, inputs: Mapping[str, Any]) -> threading.Lock:
    if not isinstance(state, State):
        raise InputError(f"state must be an anygpu.State, but is {type(state).__name__}")
    feeds.check_kind(inputs)
    return state._free_lock()


def run(
    supervisor: Supervisor,
    feeds: Feeds,
    inputs: Mapping[str, Any],
    state: State,
    wanted: Destinations,
) -> Result:
    with lock_of(state, feeds, inputs):
        runner, bound = supervisor.runner(), state._held.bound
        is_plain = not wanted.tensors and not wanted.pictures
        if is_plain and bound and bound.runner() is runner and inputs.keys() == bound.given:
            data, log = feeds(inputs, has_right_names=True), Log(runner.where)
            # After any of these the state is as it was, and is bound anew.
            errors = Mismatch, Overflow, Stale, UnsupportedError, OutOfMemoryError, DeviceLostError
            with contextlib.suppress(*errors):
                if runner.interpreter is not None and Pictures not in map(type, data.values()):
                    outputs = bound.run(data, log)
                    runner.interpreter.store.save()
                    return outputs, log
        del runner, bound
        return _bind(supervisor, feeds, inputs, state, wanted)


def _bind(
    supervisor: Supervisor,
    feeds: Feeds,
    inputs: Mapping[str, Any],
    state: State,
    wanted: Destinations,
) -> Result:
    runner, carried = supervisor.runner(), state._carried
    state._check(runner.settings.model.interface)
    for name in carried:
        if name in wanted.tensors or name in wanted.pictures:
            raise InputError(
                f"the state carries output {name!r}, so it cannot have another destination"
            )
    data = feeds(state._completed(inputs, runner.device))
    runner, (outputs, log) = supervisor.run(Request(data, carried, wanted))

    values = {source: outputs.pop(name) for name, source in carried.items()}
    taken = {*map(id, (*inputs.values(), *outputs.values()))}
    for name, value in values.items():
        # A loop may pass on, as it is, memory that the caller or another name has.
        if id(value) in taken or (isinstance(value, Cache) and value.growth.source != name):
            values[name] = copied(value)
        taken.add(id(value))

    held = Held(runner.device, values.copy)
    if log.stage is not None and can_bind(log.stage, data, values, outputs):
        with contextlib.suppress(OutOfMemoryError):  # it only makes the next run quicker
            bound = BoundValues(
                runner, log.stage, values, inputs.keys() - values.keys(), [*outputs]
            )
            held = Held(runner.device, bound.values, bound)
            runner.bound_by(state)
    state._held = held
    return outputs, log
