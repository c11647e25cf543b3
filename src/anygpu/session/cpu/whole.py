"""Runs a whole model off the GPU."""

import contextlib
from collections.abc import Sequence

from anygpu.compiler.options import Options
from anygpu.errors import UnsupportedError
from anygpu.images.jobs import Job
from anygpu.runtime.device.device import Device
from anygpu.runtime.memory.tensor import as_array
from anygpu.session.cpu import provider
from anygpu.session.interpreter import Data, Interpreter, Settings
from anygpu.session.report import Fallback, Log


class _OnNumpy(Interpreter):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings._replace(options=Options(), fallback=True), Device("cpu"))

    def run(self, job: Job, log: Log, with_model: bool = True) -> Data:
        with self._settings.model.files:  # which it reads in every run
            return super().run(job, log, with_model)


class OnOnnxRuntime(_OnNumpy):
    """`fallbacks` are the nodes that ONNX Runtime runs on the CPU, in place of an NPU."""

    def __init__(
        self, settings: Settings, session: provider.Provider, fallbacks: Sequence[Fallback] = ()
    ) -> None:
        super().__init__(settings)
        self._session, self._fallbacks = session, dict.fromkeys(fallbacks)

    def run(self, job: Job, log: Log, with_model: bool = True) -> Data:
        if not with_model:
            return Interpreter.run(self, job, log, with_model)
        data, interface = dict(job.data), self._settings.model.interface
        for conversion in job.before:
            data |= self.convert(conversion, data, log)
        outputs = self._session.run({x: as_array(data[x]) for x in interface.inputs if x in data})
        results: Data = dict(zip((x.name for x in interface.outputs), outputs, strict=True))
        for conversion in job.after:
            source = f"{conversion.source}"
            results |= self.convert(conversion, {source: results.pop(source)}, log)
        log.fallbacks |= self._fallbacks
        log.stage = None
        return results


def on_cpu(settings: Settings) -> Interpreter:
    """ONNX Runtime's CPU provider or, if that cannot take the model, the NumPy definitions."""
    model = settings.model.parsed()
    is_custom = any((x.domain, x.op_type) in settings.operators for x in model.ir.graph.all_nodes())
    if settings.uses_onnxruntime and not is_custom:
        with contextlib.suppress(UnsupportedError):
            return OnOnnxRuntime(settings, provider.for_model(model))
    return _OnNumpy(settings)
