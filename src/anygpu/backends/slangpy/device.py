"""A SlangPy device, ours or an application's, and the conditions for calling it."""

import atexit
import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import slangpy as spy

from anygpu import ending
from anygpu.backends import forks
from anygpu.backends.slang import Target
from anygpu.backends.slangpy.shader_cache import MOST_BYTES, ShaderCache
from anygpu.errors import DeviceError, DeviceLostError, OutOfMemoryError

_PLACE = re.compile(r"^.*\.cpp:\d+ in function .*$", re.MULTILINE)
_CLOSED = "the SlangPy device has been closed"
_LOST = ("DEVICE_LOST", "DEVICE_REMOVED", "DEVICE_HUNG", "DEVICE_RESET", "ILLEGAL_ADDRESS")
# Windows sets every fence of a removed device to this, so all its work seems to have ended.
_FENCE_OF_REMOVED = 2**64 - 1

_shader_caches: dict[spy.Device, ShaderCache] = {}  # of the devices that we have created

atexit.register(ending.stop_threads)  # so it comes before SlangPy's, which closes every device


def reason(error: Exception) -> str:
    """SlangPy's message without the place in its own source."""
    return _PLACE.sub("", str(error).partition("Stack trace")[0]).strip()


@contextlib.contextmanager
def only_errors(least: spy.LogLevel = spy.LogLevel.error) -> Iterator[None]:
    """SlangPy would print Slang's warnings, and its own of what we never use, such as OptiX."""
    logger = spy.Logger.get()
    level, logger.level = logger.level, least
    try:
        yield
    finally:
        logger.level = level


def _create(target: Target, luid: bytes, shader_cache: Path | None) -> spy.Device:
    device = spy.Device(
        spy.DeviceType[target],
        adapter_luid=list(luid.ljust(16, b"\0")),
        shader_cache_path=shader_cache,
        shader_cache_size=MOST_BYTES,
        enable_rhi_validation=False,
        enable_hot_reload=False,
        # On Vulkan, SlangPy's barriers name its stage wherever the GPU has it, enabled or not.
        enable_ray_tracing=target == "vulkan",
        enable_cuda_launch_from_gfx=False,
    )
    spy.pop_current_device()  # or it would displace an application's own
    return device


def create(target: Target, luid: bytes, identity: object) -> spy.Device:
    """`identity` stands for the GPU and its driver."""
    shaders, device = ShaderCache(identity), None
    try:
        if folder := shaders.unpack():
            # LMDB does not work on every file system, nor with every path on Windows.
            with contextlib.suppress(RuntimeError), only_errors(spy.LogLevel.fatal):
                device = _create(target, luid, folder)
    finally:
        shaders.hide(is_used=device is not None)
    if device is not None:
        _shader_caches[device] = shaders
        device.register_device_close_callback(_close_shader_cache)
        return device
    try:
        with only_errors():
            return _create(target, luid, None)
    except RuntimeError as error:
        raise DeviceError(f"SlangPy cannot open the device: {reason(error)}") from None


def keep_shaders(device: spy.Device) -> None:
    if (shaders := _shader_caches.get(device)) and device.shader_cache_stats.miss_count:
        shaders.save_if_due()


def _close_shader_cache(device: spy.Device) -> None:
    shaders = _shader_caches.pop(device)
    if device.shader_cache_stats.miss_count:
        shaders.save()
    shaders.close()


class Access:
    """Every call to SlangPy is made inside `with access() as device`."""

    def __init__(self, device: spy.Device) -> None:
        forks.check()
        forks.note_driver()
        self.loss: str | None = None  # how it showed that the device is lost
        self.depth = 0  # of the calls that are under way
        self.target: Target = device.info.type.name  # type: ignore[assignment]
        self.device: spy.Device | None = device
        self._lock = threading.RLock()
        self._farewells: list[Callable[[], None]] = []
        device.register_device_close_callback(self._closed)

    def on_close(self, farewell: Callable[[], None]) -> None:
        """SlangPy closes every device at exit, and then reports each object that is still held."""
        self._farewells.append(farewell)

    def _closed(self, _device: spy.Device) -> None:
        """A closed device crashes the process when it is used, so a call under way ends first."""
        patience = 0 if forks.has_inherited_driver else ending.PATIENCE
        is_locked = self._lock.acquire(timeout=patience)
        if is_locked and not forks.has_inherited_driver:
            self.notice_removal()
        self.device = None
        if is_locked:
            self._lock.release()
        while self._farewells:
            self._farewells.pop()()

    def check(self) -> spy.Device:
        forks.check()
        if (device := self.device) is None:
            ending.stop_if_late(_CLOSED)
            raise DeviceError(_CLOSED)
        if self.loss is not None:
            raise DeviceLostError(self.loss)
        return device

    def notice_removal(self) -> None:
        """For before the end of any work is trusted, or a failure is blamed on something else."""
        with contextlib.suppress(RuntimeError):  # an API that can fail here does so elsewhere too
            if self.device is not None and self.device.is_submit_finished(_FENCE_OF_REMOVED):
                self.loss = "the device was lost: the system has removed or reset it"

    def error_of(self, error: RuntimeError) -> DeviceError:
        message = reason(error)
        self.notice_removal()
        if any(word in message for word in _LOST):
            self.loss = f"the device was lost: {message}"
        if self.loss is not None:
            return DeviceLostError(self.loss)
        if "OUTOFMEMORY" in message or "OUT_OF_" in message:
            return OutOfMemoryError(f"out of memory: {message}")
        return DeviceError(f"SlangPy failed: {message}")

    @contextlib.contextmanager
    def __call__(self) -> Iterator[spy.Device]:
        forks.check()
        with self._lock:
            device, depth = self.check(), self.depth
            try:
                self.depth = depth + 1
                if self.target == "cuda":  # a context is current for one thread
                    with device.cuda_context_scope():
                        yield device
                else:
                    yield device
            except RuntimeError as error:
                raise self.error_of(error) from None
            finally:
                self.depth = depth
