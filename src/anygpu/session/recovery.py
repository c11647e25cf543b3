"""Opens a session's device, and sees its runs through when that is lost or out of memory."""

import math
import threading
import time
import warnings
from collections.abc import Mapping
from typing import Any

from anygpu.backends import forks
from anygpu.errors import (
    DeviceError,
    DeviceLostError,
    FallbackWarning,
    InputError,
    OutOfMemoryError,
    UnsupportedError,
)
from anygpu.runtime.device import choice, opening
from anygpu.runtime.device.device import Device
from anygpu.runtime.memory.tensor import Tensor
from anygpu.session.binding import Uploaded
from anygpu.session.runner import Loaded, Request, Result, Runner

# Losses this close are probably the model's doing, and Windows stops at the sixth in a minute.
_SECONDS_BETWEEN_LOSSES = 60
# After so many failures in a row, attempts on the GPU take only a share of the time.
_SHORTAGES_IN_A_ROW, _SHARE_FOR_ATTEMPTS = 3, 0.1

# A device, or the arguments that open one.
Wanted = Device | Mapping[str, Any]


def _open(loaded: Loaded, wanted: Wanted) -> Runner:
    if isinstance(wanted, Device):
        return Runner(loaded, wanted)
    options = dict(wanted)
    spec = options.pop("spec")
    if choice.is_npu(name := choice.name_of(spec)):
        return Runner(loaded, Device("cpu", **options), where=name)
    try:
        adapter = choice.choose(spec, opening.wishes(**options))
    except choice.NoGpu as reason:
        if not loaded.settings.fallback:
            raise UnsupportedError(f"there is no GPU, and fallback is off: {reason}") from None
        return Runner(loaded, Device("cpu"), why_cpu=f"there is no GPU: {reason}")
    return Runner(loaded, Device("cpu" if adapter is None else adapter.info.id, **options))


def _without_lost_tensors(request: Request) -> Request:
    data = dict(request.data)
    for kind, tensors in (("input", request.data), ("output", request.wanted.tensors)):
        for key, x in tensors.items():
            if isinstance(x, Uploaded) and x._is_lost:
                data[key] = x.array
            elif isinstance(x, Tensor) and x._is_lost:
                raise DeviceLostError(
                    f"the device was lost, and with it the tensor of {kind} {key!r}; "
                    "the session works again once that is given anew"
                )
    return request._replace(data=data)


class Supervisor:
    """It opens the device when first asked for a runner. If it `rescues`, no run fails with it."""

    def __init__(self, loaded: Loaded, wanted: Wanted, rescues: bool) -> None:
        self._loaded, self._wanted, self._rescues = loaded, wanted, rescues
        self._runner: Runner | None = None
        self._lock = threading.RLock()
        self._opened: tuple[Device, str] | None = None  # those of the last runner
        self._is_closed = False
        self._lost_at = -math.inf
        self._shortages, self._shortage, self._next_attempt = 0, "", -math.inf

    def close(self) -> None:
        self._is_closed = True
        self._runner = None

    def device(self) -> Device:
        return self._opened[0] if self._is_closed and self._opened else self.runner().device

    def where(self) -> str:
        return self._opened[1] if self._opened else self.runner().where

    def runner(self) -> Runner:
        runner = self._runner
        if runner is None or runner.device.is_lost or forks.has_inherited_driver:
            return self._replace(runner)
        return runner

    def _replace(self, old: Runner | None, gives_up: bool = False) -> Runner:
        if old is not None:
            if old.device._queue is None:  # the CPU needs no driver
                return old
            forks.check()
        with self._lock:
            if self._is_closed:
                raise InputError("the session has been closed")
            if self._runner is not old and self._runner is not None:  # another thread was first
                return self._runner
            if old is None:
                new = _open(self._loaded, self._wanted)
            else:
                new = self._after_loss(old.device, gives_up)
            self._opened = new.device, new.where
            self._runner = None if self._is_closed else new
        if old is not None and self._rescues and new.why_cpu is None:
            message = f"{old.where} was lost, so it has been opened again"
            warnings.warn(message, FallbackWarning, stacklevel=1)
        return new

    def _after_loss(self, lost: Device, gives_up: bool) -> Runner:
        before, self._lost_at = self._lost_at, time.monotonic()
        name = lost.info.id
        if self._rescues and (gives_up or self._lost_at - before < _SECONDS_BETWEEN_LOSSES):
            reason = f"{name} was lost twice in a short time"
        elif lost._arguments is None:
            reason = f"{name} was lost, and only the application can open it again"
        else:
            try:
                return Runner(self._loaded, Device(**{**lost._arguments, "spec": name}))
            except DeviceError as error:
                reason = f"{name} was lost, and cannot be opened again: {error}"
        if not self._rescues:
            raise DeviceLostError(reason)
        return Runner(self._loaded, Device("cpu"), why_cpu=reason)

    def run(self, request: Request) -> tuple[Runner, Result]:
        """Each retry lies outside its handler, whose traceback holds the failed run's memory."""
        runner, has_failed = self._runner, False
        if runner is None or forks.has_inherited_driver or (runner.gpu and runner.gpu.is_lost):
            runner = self._replace(runner)
        while True:
            if self._lost_at > -math.inf:
                request = _without_lost_tensors(request)
            if (started := time.monotonic()) < self._next_attempt:
                return runner, runner.run(request, self._shortage)
            try:
                result, self._shortages = runner.run(request), 0
                return runner, result
            except OutOfMemoryError as error:
                if not self._rescues or runner.gpu is None:
                    raise
                self._shortages, self._shortage = self._shortages + 1, str(error)
            except DeviceLostError:
                if not self._rescues or not runner.device.is_lost:
                    raise
            if not runner.device.is_lost:
                return runner, self._after_shortage(runner, request, started)
            runner, has_failed = self._replace(runner, gives_up=has_failed), True
            if request.progress is not None:
                request.progress.total = request.progress.done

    def _after_shortage(self, runner: Runner, request: Request, started: float) -> Result:
        if self._shortages >= _SHORTAGES_IN_A_ROW:
            self._next_attempt = started + (time.monotonic() - started) / _SHARE_FOR_ATTEMPTS
        if runner.device._queue is not None:
            runner.device._queue.trim()
        return runner.run(request, self._shortage)
