"""Runs that are prepared now and made later."""

import contextlib
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from anygpu.activity import Callback
from anygpu.background import Pending
from anygpu.errors import DeviceLostError, OutOfMemoryError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.ops.known import LARGEST
from anygpu.runtime.device.device import Device
from anygpu.runtime.memory.tensor import Tensor
from anygpu.session.snapshots import anchored, snapshot
from anygpu.session.state import State

if TYPE_CHECKING:
    from anygpu.session.session import Session

Outputs = dict[str, Any]


class Uploaded(Tensor):
    """A bound array on the device. The host's copy outlives a loss of that."""

    def __init__(self, device: Device, array: Array) -> None:
        tensor = device.tensor(array)
        super().__init__(tensor._queue, tensor._buffer, "device", array.dtype, array.shape)
        self.array = array


def _placed(device: Device, data: Any) -> Any:
    # Small arrays are often shapes, which the host needs.
    is_data = isinstance(data, np.ndarray) and data.size > LARGEST and data.dtype in dtypes.ALL
    if is_data and device.capabilities is not None:
        with contextlib.suppress(OutOfMemoryError, DeviceLostError):  # a run will meet it, too
            return Uploaded(device, data)
    return data


class Binding:
    """Inputs, destinations and a state that many runs share. `Session.bind` makes one.

    An array is copied to the device as it is bound, and a picture is decoded. A `Tensor` is not
    copied, so each run reads what it holds by then.
    """

    def __init__(
        self, session: "Session", state: State | None, outputs: Mapping[str, Any] | None
    ) -> None:
        self._session, self._state, self._device = session, state, session.device
        self._outputs = anchored(outputs)
        self._inputs: dict[str, Any] = {}

    __iter__ = None

    def __setitem__(self, name: str, value: Any) -> None:
        """Bind an input, in place of what it had."""
        data = _placed(self._session.device, snapshot(self._session._feeds.one(name, value)))
        self._inputs = {**self._inputs, name: data}

    def run(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        progress: Callback | None = None,
        cancel: threading.Event | None = None,
    ) -> Outputs:
        """Run the model. `inputs` apply to this run alone, and override the bound ones."""
        return self._session.run(
            self._with(inputs), self._state, outputs=self._outputs, progress=progress, cancel=cancel
        )

    def run_async(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        progress: Callback | None = None,
        cancel: threading.Event | None = None,
    ) -> Pending[Outputs]:
        return self._session.run_async(
            self._with(inputs), self._state, outputs=self._outputs, progress=progress, cancel=cancel
        )

    def _with(self, inputs: Mapping[str, Any] | None) -> Mapping[str, Any]:
        if self._device.is_lost:
            self._device = device = self._session.device
            self._inputs = {
                name: _placed(device, x.array) if isinstance(x, Uploaded) else x
                for name, x in self._inputs.items()
            }
        if inputs is None:
            return self._inputs
        self._session._feeds.check_kind(inputs)
        return {**self._inputs, **inputs}
