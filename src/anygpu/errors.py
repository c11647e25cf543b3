"""The errors and warnings that anygpu raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of every error that anygpu raises."""


class ModelError(Error):
    """A model is missing, damaged or not valid."""


class InputError(Error, ValueError):
    """An argument or an input has the wrong name, type, shape or value."""


class UnsupportedError(Error):
    """The work is valid, but cannot run on the chosen device."""


class TooLarge(UnsupportedError):
    """A tensor is beyond what the device can address."""


class MissingShader(UnsupportedError):
    """A shader has not been precompiled, and there is no compiler."""


class CancelledError(Error):
    """The caller has cancelled the work."""


class DeviceError(Error):
    """A device cannot be opened, or its driver failed."""


class OutOfMemoryError(DeviceError):
    """The device, or the host on its behalf, is out of memory."""


@contextmanager
def host_memory() -> Iterator[None]:
    """Turns Python's MemoryError into ours."""
    try:
        yield
    except MemoryError as error:
        raise OutOfMemoryError(f"out of memory on the host: {error}") from None


class DeviceLostError(DeviceError):
    """The driver reset the device. Everything on it is gone."""


class CompileError(Error):
    """A shader did not compile."""


class FallbackWarning(UserWarning):
    """Work runs on a slower path than the one that was asked for."""


class AssumptionWarning(UserWarning):
    """Something that a result depends on was not known, and had to be assumed."""
