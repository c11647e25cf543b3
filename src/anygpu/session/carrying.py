"""Runs with a `State`, which supplies some inputs and keeps some outputs."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Mapping
from typing import Any

from anygpu.errors import DeviceLostError, InputError, OutOfMemoryError, UnsupportedError
from anygpu.runtime.fence import Overflow
from anygpu.runtime.program import Mismatch
from anygpu.session.caches import Cache
from anygpu.session.destinations import Destinations
from anygpu.session.feeds import Feeds
from anygpu.session.image_inputs import Pictures
from anygpu.session.report import Log
from anygpu.session.runner import Request, Result
from anygpu.session.state import Held, Shortcut, State, copied
from anygpu.session.steady import Steady, is_steady
from anygpu.session.supervisor import Supervisor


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
        is_plain = not wanted.tensors and not wanted.pictures
        again = _repeat(supervisor, feeds, inputs, state) if is_plain else None
        return again or _carry(supervisor, feeds, inputs, state, wanted)


def _carry(
    supervisor: Supervisor,
    feeds: Feeds,
    inputs: Mapping[str, Any],
    state: State,
    wanted: Destinations,
) -> Result:
    runner = supervisor.runner()
    results, carried = runner.loaded.results, state._keys(runner.loaded.model)
    for name in state._carried:
        if (key := results[name]) in wanted.tensors or key in wanted.pictures:
            raise InputError(f"the state carries output {name!r}, so it can go nowhere else")
    data = feeds(state._completed(inputs, runner.device))
    runner, (outputs, log) = supervisor.run(Request(data, carried, wanted))

    values = {source: outputs.pop(name) for name, source in state._carried.items()}
    taken = {*map(id, (*inputs.values(), *outputs.values()))}
    for name, value in values.items():
        # A loop may pass on, as it is, memory that the caller or another name has.
        if id(value) in taken or (isinstance(value, Cache) and value.growth.source != name):
            values[name] = copied(value)
        taken.add(id(value))

    keys = dict(zip(values, carried.values(), strict=True))
    after = {keys[name]: value for name, value in values.items()}
    returned = {name: key for name, key in results.items() if key not in carried}
    held = Held(runner.device, values.copy)
    if log.stage is not None and is_steady(log.stage, data, after, returned.values()):
        with contextlib.suppress(OutOfMemoryError):  # it only makes the next run quicker
            steady, given = Steady(log.stage, after), frozenset(inputs.keys() - values.keys())
            shortcut = Shortcut(weakref.ref(runner), given, returned, steady)
            held = Held(runner.device, functools.partial(steady.values, keys), shortcut)
            runner.pinned_by(state)
    state._held = held
    return outputs, log


def _repeat(
    supervisor: Supervisor, feeds: Feeds, inputs: Mapping[str, Any], state: State
) -> Result | None:
    """None if this run is not like the last. Then the state is as it was."""
    runner, shortcut = supervisor.runner(), state._held.shortcut
    if shortcut is None or shortcut.runner() is not runner or inputs.keys() != shortcut.inputs:
        return None
    data, log = feeds.checked(inputs), Log(runner.where)
    if Pictures in map(type, data.values()):
        return None
    try:
        shortcut.steady.run(data, log)
    except (Mismatch, Overflow, UnsupportedError, OutOfMemoryError, DeviceLostError):
        return None
    return {name: data[key] for name, key in shortcut.outputs.items()}, log
