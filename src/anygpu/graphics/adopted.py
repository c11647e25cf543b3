"""What all devices that belong to an application have in common."""

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from anygpu.backends.base import Buffer as Memory
from anygpu.backends.base import Span
from anygpu.errors import DeviceError, InputError
from anygpu.graphics.passes import Pass, wait_until_idle
from anygpu.graphics.recorder import Api
from anygpu.graphics.texture import Texture
from anygpu.runtime.device.device import Device
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.memory.buffer import Buffer
from anygpu.runtime.memory.tensor import TENSOR_ALIGNMENT, Tensor
from anygpu.runtime.program import Program

if TYPE_CHECKING:
    from anygpu.session.session import Session


class AdoptedDevice(Device):
    """An application's device: a `VulkanDevice` or a `SlangPyDevice`.

    It can do all that a `Device` does. That submits to the application's queue, as `prepare`
    does, so no other thread may use the queue meanwhile.
    """

    def __init__(self, api: Api) -> None:
        self._api: Api | None = api
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._attach(api.gpu)

    def _open_api(self) -> Api:
        if self._api is None:
            raise DeviceError("the device has been closed")
        return self._api

    def _wrapped(self, memory: Memory) -> Buffer:
        if memory.size % TENSOR_ALIGNMENT or memory.size <= 0:
            raise InputError(
                f"a buffer of {memory.size:,} bytes cannot be used: kernels move "
                f"{TENSOR_ALIGNMENT} at once, so its size must be a multiple of that"
            )
        return Buffer(self._queue, Span(memory, 0, memory.size), "device")

    def prepare(
        self,
        model: "Session | Program",
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Tensor | Texture],
        carried: Mapping[str, str] | None = None,
    ) -> Pass:
        """Do all the compiling, checking and uploading that a run on these arguments needs.

        An input is a `Texture`, a `Tensor`, or an array that never changes. `carried` maps outputs
        of a session to the inputs that they become in the next run. What would need the host
        during a run raises UnsupportedError, which names the node.
        """
        api = self._open_api()
        self._check_arguments(inputs, outputs, carried or {})
        if isinstance(model, Program):
            if carried:
                raise InputError("a program carries values by the `aliases` of `Device.compile`")
            program = model
        else:
            # These import ONNX, which a program does not need.
            from anygpu.graphics import models
            from anygpu.session.session import Session

            if not isinstance(model, Session):
                raise InputError(f"expected a Session or a Program, not {type(model).__name__}")
            if model.device is not self:
                raise InputError(f"the session runs on {model.device}, and not on {self}")
            with model._model.files:
                program, inputs = models.whole(model, inputs, outputs, carried or {})
        if not isinstance(program, GpuProgram) or program._queue is not self._queue:
            raise InputError(f"{program!r} is not a program of {self}")
        placed = {
            name: x if isinstance(x, Tensor | Texture) else self.tensor(np.asarray(x))
            for name, x in inputs.items()
        }
        result = Pass(api, program, placed, outputs, program is not model)
        self._passes.add(result)
        return result

    def _check_arguments(self, *arguments: Mapping[str, Any]) -> None:
        for what, given in zip(("inputs", "outputs", "carried"), arguments, strict=True):
            if not isinstance(given, Mapping):
                raise InputError(f"{what} must be a dict, but is {type(given).__name__}")
            for name, x in given.items():
                if isinstance(x, Texture) and x._device is not self:
                    raise InputError(f"the texture for {name!r} belongs to another device")
                is_native = type(x).__module__.startswith("slangpy")
                if is_native or (what == "outputs" and not isinstance(x, Tensor | Texture)):
                    raise InputError(
                        f"{name!r} needs a Texture or a Tensor, not {type(x).__name__}; "
                        "`wrap_texture` and `wrap_buffer` lead to those"
                    )
        if not any(arguments[1:]):
            raise InputError("a pass needs an output")

    def close(self) -> None:
        """Wait for the queue, and free all that anygpu has on the device."""
        api, self._api = self._api, None
        if api is not None:
            assert self._queue is not None
            wait_until_idle(self._queue)
            for each in list(self._passes):
                each._release()
            api.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
