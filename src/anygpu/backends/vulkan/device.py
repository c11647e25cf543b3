"""A logical device and its queue, which also decides when released things can be destroyed."""

import collections
import contextlib
import ctypes
import math
import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

from anygpu import ending
from anygpu.backends import forks
from anygpu.backends.base import Feature
from anygpu.backends.vulkan import constants as c
from anygpu.backends.vulkan import structures as s
from anygpu.backends.vulkan.adapter import Adapter
from anygpu.backends.vulkan.declare import array
from anygpu.backends.vulkan.functions import Functions, create
from anygpu.errors import DeviceError, DeviceLostError

_SECONDS_TO_STOP = 10  # for the work of a lost device, which has usually ended already

# An application may have destroyed its own device by the time of the exit.
_ours: "weakref.WeakSet[LogicalDevice]" = weakref.WeakSet()


class LogicalDevice:
    """Submissions are numbered by one timeline semaphore; a number is a ticket."""

    def __init__(self, adapter: Adapter, features: Collection[Feature], is_low: bool) -> None:
        forks.check()
        forks.note_driver()
        self.adapter = adapter
        self.features = features
        if adopted := adapter.adopted:
            handle, self.has_low_priority = adopted.device, False
        else:
            handle, self.has_low_priority = adapter.create_device(features, is_low)
        self.handle = handle
        self.is_closed = False
        self.loss: str | None = None  # how it showed that the device is lost
        self.vk = Functions(
            lambda name: adapter.instance.vk.GetDeviceProcAddr(handle, name), self._note
        )

        self._queue = ctypes.c_void_p(adopted.queue if adopted else 0)
        if not self._queue:
            self.vk.GetDeviceQueue(handle, adapter.queue_family, 0, ctypes.byref(self._queue))
        timeline = s.SemaphoreTypeCreateInfo(semaphoreType=c.SEMAPHORE_TYPE_TIMELINE)
        self._semaphore = self.create("Semaphore", s.SemaphoreCreateInfo(pNext=timeline))
        self._semaphores = array([self._semaphore], "u64")

        self._submit_lock = threading.Lock()
        self._submitted = ctypes.c_uint64(0)
        self.accepted = 0  # the same, unless a submission is being made or was interrupted
        self._command_buffer = ctypes.c_void_p()
        self._submit_info = s.SubmitInfo(
            pNext=s.TimelineSemaphoreSubmitInfo(
                signalSemaphoreValueCount=1, pSignalSemaphoreValues=self._submitted
            ),
            commandBufferCount=1,
            pCommandBuffers=self._command_buffer,
            signalSemaphoreCount=1,
            pSignalSemaphores=self._semaphores,
        )
        self._wait_info = s.SemaphoreWaitInfo(semaphoreCount=1, pSemaphores=self._semaphores)

        self._watched: dict[int, tuple[weakref.ref[Any], Callable[[], None]]] = {}
        self._dead: collections.deque[weakref.ref[Any]] = collections.deque()
        self._released: collections.deque[tuple[int, Callable[[], None]]] = collections.deque()
        self._collect_lock = threading.Lock()
        if not adopted:
            _ours.add(self)

    def create(self, kind: str, info: Any) -> int:
        return create(getattr(self.vk, f"Create{kind}"), self.handle, info)

    def destroy(self, kind: str, handle: int) -> None:
        getattr(self.vk, f"Destroy{kind}")(self.handle, handle, None)

    def _note(self, error: DeviceError) -> None:
        if isinstance(error, DeviceLostError):
            self.loss = self.loss or str(error)

    def submit(self, command_buffers: Sequence[int]) -> int:
        """One call each, or a driver could join them. Nothing comes between: scratch is shared."""
        if self.is_closed or self.loss or forks.has_inherited_driver:
            self.check()
        with self._submit_lock:
            for command_buffer in command_buffers:
                self._command_buffer.value = command_buffer
                self._submitted.value += 1
                try:
                    if code := self.vk.QueueSubmit(
                        self._queue, 1, ctypes.byref(self._submit_info), 0
                    ):
                        self.vk.check("QueueSubmit", code)
                except Exception:
                    self._submitted.value -= 1
                    raise
                self.accepted = self._submitted.value
            return self.accepted

    def completed(self) -> int:
        if self.is_closed or self.loss or forks.has_inherited_driver:
            self.check()
        value = ctypes.c_uint64()
        if code := self.vk.GetSemaphoreCounterValue(
            self.handle, self._semaphore, ctypes.byref(value)
        ):
            self.vk.check("GetSemaphoreCounterValue", code)
        if value.value > self._submitted.value:  # Windows ends all waits thus when it resets a GPU
            self.loss = "the device was lost (the system has reset it)"
            self.check()
        return value.value

    def sleep(self, ticket: int, seconds: float) -> None:
        """Until that work has ended, or for so long."""
        info, value = s.SemaphoreWaitInfo.from_buffer_copy(self._wait_info), ctypes.c_uint64(ticket)
        info.pValues = ctypes.addressof(value)
        if code := self.vk.WaitSemaphores(
            self.handle, ctypes.byref(info), math.ceil(seconds * 1e9)
        ):
            self.vk.check("WaitSemaphores", code)

    def drain(self, seconds: float) -> None:
        """Until all work has ended, also that of an interrupted `submit`, or for so long."""
        with contextlib.suppress(DeviceError):  # it is closed, lost, or a parent process's
            self.check()
            self.sleep(self._submitted.value, seconds)

    def when_unused(self, owner: object, destroy: Callable[[], None]) -> None:
        """Call `destroy` once `owner` is garbage and all work submitted until then has ended."""
        # The collector calls this from anywhere. A callback in Python would swallow a Ctrl-C.
        watch = weakref.ref(owner, self._dead.append)
        self._watched[id(watch)] = watch, destroy

    def _ended(self) -> float:
        """The last ticket whose memory the device no longer uses."""
        if self.loss is None:
            with contextlib.suppress(DeviceLostError):
                return self.completed()
        with contextlib.suppress(DeviceLostError):
            self.sleep(self.accepted, _SECONDS_TO_STOP)
        return math.inf

    def collect(self, blocking: bool = False) -> None:
        """Without `blocking`, it leaves the work to a thread that is already at it."""
        if blocking or ((self._dead or self._released) and not self._collect_lock.locked()):
            with self._collect_lock:  # Ctrl-C can come between an `acquire` and its `try`
                while self._dead:
                    # Ctrl-C may have come before it was noted.
                    if watched := self._watched.pop(id(self._dead.popleft()), None):
                        self._released.append((self._submitted.value, watched[1]))
                ended = self._ended()
                while self._released and self._released[0][0] <= ended:
                    self._released.popleft()[1]()

    def destroy_all(self) -> None:
        """Act as if every owner had become garbage. All work must have ended."""
        with self._collect_lock:
            destroyers = [x for _, x in (*self._released, *self._watched.values())]
            self._released.clear()
            self._watched.clear()  # a reference that goes before its object calls nothing back
            self._dead.clear()
        for destroy in destroyers:
            destroy()

    def close(self) -> None:
        """Leave an adopted device to its application. Every later call raises."""
        self.destroy("Semaphore", self._semaphore)
        if not self.adapter.adopted:
            self.vk.DestroyDevice(self.handle, None)
        self.is_closed = True
        self.vk = Functions(lambda _: self.check())

    def check(self) -> None:
        if forks.has_inherited_driver:
            forks.check()
        if self.is_closed:
            raise DeviceError("the device has been closed")
        if self.loss is not None:
            raise DeviceLostError(self.loss)


@ending.when_alone
def _drain_all() -> None:
    """The exit tears a driver down under its own threads, which crash if they are at work."""
    deadline = time.monotonic() + ending.PATIENCE
    for device in list(_ours):
        device.drain(max(deadline - time.monotonic(), 0))
