"""Runs a module's loops. The host counts the iterations, and the body runs on the device."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from anygpu.errors import InputError
from anygpu.ir.dtypes import Array
from anygpu.limits import MOST_COUNTED_ITERATIONS, MOST_OPEN_ITERATIONS, loop_refusal
from anygpu.module.module import Key, Loop, Scan, Stacked
from anygpu.runtime.memory.tensor import as_array
from anygpu.session.queued import Queued, Widened, arrived
from anygpu.session.report import Log

# The product of the trip counts of the counted loops that are running.
_around = ContextVar[float]("around", default=1)

Iterate = Callable[[Sequence[Any], bool], list[Any]]  # told whether it may leave without waiting


def _stack(node: str, items: Sequence[Any], stacked: Stacked) -> Array:
    arrays = [*map(arrived, items)]
    try:
        if arrays:
            return np.stack(arrays[:: -1 if stacked.is_reversed else 1], stacked.axis)
        return np.moveaxis(
            np.empty((0, *stacked.empty.shape), stacked.empty.dtype), 0, stacked.axis
        )
    except (ValueError, OverflowError) as error:
        raise InputError(f"{node} cannot stack {stacked.name!r}: {error}") from None


def _stacked(node: str, rows: Sequence[Sequence[Any]], columns: Sequence[Stacked]) -> list[Array]:
    return [_stack(node, [row[i] for row in rows], x) for i, x in enumerate(columns)]


def _only(loop: Loop, what: str, data: Any, kinds: str) -> Array:
    array = as_array(data)
    if not isinstance(array, np.ndarray) or array.size != 1 or array.dtype.kind not in kinds:
        kind = "bool" if "b" in kinds else "integer"
        raise InputError(f"{loop.node}: its {what} must be one {kind}")
    return array


def _loop(
    loop: Loop, inputs: Sequence[Any], iterate: Iterate, wait: Callable[[], None]
) -> list[Any]:
    limit, condition, *states = [*inputs, None, None][: 2 + loop.states]
    count = math.inf if limit is None else _only(loop, "trip count", limit, "iu").item()
    going = np.array(True) if condition is None else _only(loop, "condition", condition, "biu")
    heeded = condition is not None or limit is None
    counted, around = loop.is_counted or not heeded, _around.get()
    allowed: float = MOST_OPEN_ITERATIONS
    if counted:
        allowed = count if count * around <= MOST_COUNTED_ITERATIONS else 1
        around *= count if count <= MOST_COUNTED_ITERATIONS else 1

    rows, token = [], _around.set(around)
    try:
        for number in itertools.count():
            is_sure = counted and number > 1  # the condition has held after an iteration
            if number >= count or (heeded and not is_sure and not going.item()):
                break
            if number >= allowed:
                raise InputError(loop_refusal(loop.node, counted))
            is_queued = counted and number > 0
            going, *results = iterate([np.array(number, np.int64), going, *states], is_queued)
            going = going if is_queued else _only(loop, "condition", going, "biu")
            states = results[: loop.states]
            rows.append(results[loop.states :])
    finally:
        _around.reset(token)
    wait()
    return [*states, *_stacked(loop.node, rows, loop.stacked)]


def _along(scan: Scan, data: Any, axis: int) -> Array:
    array = np.asarray(as_array(data))
    if not -array.ndim <= axis < array.ndim:
        raise InputError(f"{scan.node}: {list(array.shape)} has no axis {axis}")
    return np.moveaxis(array, axis, 0)


def _scan(
    scan: Scan, inputs: Sequence[Any], iterate: Iterate, wait: Callable[[], None]
) -> list[Any]:
    states, rows = inputs[: scan.states], []
    sources = zip(inputs[scan.states :], scan.axes, scan.backwards, strict=True)
    scanned = [_along(scan, x, axis)[:: -1 if back else 1] for x, axis, back in sources]
    if len({len(x) for x in scanned}) > 1:
        raise InputError(f"{scan.node}: the inputs that it scans differ in length")
    if len(scanned[0]) > MOST_COUNTED_ITERATIONS:
        raise InputError(loop_refusal(scan.node, counted=True))
    for number in range(len(scanned[0])):
        results = iterate([*states, *(x[number, ...] for x in scanned)], True)
        states = results[: scan.states]
        rows.append(results[scan.states :])
    wait()
    return [*states, *_stacked(scan.node, rows, scan.stacked)]


def _scan_each(scan: Scan, inputs: Sequence[Any], *running: Any) -> list[Any]:
    """Opset 8 has a batch of sequences. The outputs of a short one are padded with zeros."""
    lengths, *batched = map(as_array, inputs)
    longest, batch = _along(scan, batched[-1], 1).shape[:2]
    if any(len(_along(scan, x, 0)) != batch for x in batched):
        raise InputError(f"{scan.node}: its inputs differ in their batch sizes")
    lengths = np.full(batch, longest) if lengths is None else lengths
    if lengths.shape != (batch,) or ((lengths < 0) | (lengths > longest)).any():
        raise InputError(
            f"{scan.node}: the lengths {lengths.tolist()} do not fit "
            f"{batch} sequences of {longest} steps"
        )
    rows, count = [], scan.states
    for i, length in enumerate(lengths):
        own = [*(x[i, ...] for x in batched[:count]), *(x[i, :length] for x in batched[count:])]
        results = _scan(scan, own, *running)
        padding = (0, longest - length)
        padded = [np.pad(y, [padding] + [(0, 0)] * (y.ndim - 1)) for y in results[count:]]
        rows.append([*results[:count], *padded])
    return _stacked(scan.node, rows, scan.batched or ())


def run(
    loop: Loop | Scan,
    body: Callable[[dict[Key, Any], Log, Queued | None], list[Any]],
    fetch: Callable[[Key, dict[Key, Any]], Any],
    data: dict[Key, Any],
    log: Log,
) -> None:
    """Add its outputs to `data`."""
    outer = {key: data[key] for key in loop.captured if key in data}
    inputs = [None if key is None else fetch(key, data) for key in loop.inputs]
    queued = Queued({*loop.body.results[: loop.states + isinstance(loop, Loop)]})
    how: Any = _loop if isinstance(loop, Loop) else _scan if loop.batched is None else _scan_each

    def iterate(arguments: Sequence[Any], is_queued: bool) -> list[Any]:
        given = outer | dict(zip(loop.arguments, arguments, strict=True))
        return body(given, log, queued if is_queued else None)

    def attempt() -> list[Any]:
        try:
            return list(how(loop, inputs, iterate, queued.wait))
        except InputError:
            queued.wait()  # what an earlier iteration has met goes first
            raise

    dispatches = len(log.dispatches)
    while True:
        try:
            data.update(zip(loop.outputs, attempt(), strict=False))
            return
        except Widened:
            del log.dispatches[dispatches:]
