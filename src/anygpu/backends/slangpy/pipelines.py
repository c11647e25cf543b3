"""Compute pipelines, and where each takes its parameters and its buffers."""

import weakref
from collections.abc import Sequence

import slangpy as spy

from anygpu import activity
from anygpu.backends import cache, slang, spirv
from anygpu.backends.base import Capabilities, Refusal, Shader
from anygpu.backends.slangpy.adapter import pins_waves
from anygpu.backends.slangpy.device import Access, keep_shaders, only_errors, reason
from anygpu.errors import CompileError


class SlangPyPipeline:
    """Its first global is the parameters, and the slots follow. On D3D12, NVAPI's come last."""

    def __init__(self, program: spy.ShaderProgram, native: spy.ComputePipeline) -> None:
        self.program, self.native = program, native

    def release(self) -> None:
        vars(self).clear()


class Pipelines:
    def __init__(self, access: Access, capabilities: Capabilities, modes: spirv.FloatModes) -> None:
        self._access, self._capabilities, self._modes = access, capabilities, modes
        self._live: weakref.WeakValueDictionary[Shader, SlangPyPipeline]
        self._live = weakref.WeakValueDictionary()
        access.on_close(self._release)

    def get(self, shaders: Sequence[Shader]) -> list[SlangPyPipeline | Refusal]:
        found: dict[Shader, SlangPyPipeline | Refusal] = {}
        modules: dict[str, spy.SlangModule] = {}
        session = None
        distinct, progress = dict.fromkeys(shaders), activity.pipeline_progress()
        progress.expect(len(distinct))
        for shader in distinct:
            activity.check()
            with self._access() as device:
                if (pipeline := self._live.get(shader)) is None:
                    session = session or self._session(device)
                    try:
                        pipeline = self._create(device, session, modules, shader)
                    except (RuntimeError, spy.SlangCompileError) as error:
                        self._access.notice_removal()
                        self._access.check()
                        if shader.custom is not None or isinstance(error, spy.SlangCompileError):
                            raise CompileError(reason(error)) from None
                        refusal = Refusal(reason(error))
                    else:
                        self._live[shader] = pipeline
            found[shader] = pipeline or refusal
            progress.step()
        if session is not None:
            with self._access() as device:
                keep_shaders(device)
        return [found[shader] for shader in shaders]

    def _session(self, device: spy.Device) -> spy.SlangSession:
        """A session never forgets a module, so it serves one plan, and goes with its pipelines."""
        options = spy.SlangCompilerOptions()
        if self._access.target != "vulkan":
            options.floating_point_mode = spy.SlangFloatingPointMode.precise
        return device.create_slang_session(options)

    @only_errors()
    def _create(
        self,
        device: spy.Device,
        session: spy.SlangSession,
        modules: dict[str, spy.SlangModule],
        shader: Shader,
    ) -> SlangPyPipeline:
        def module(source: str) -> spy.SlangModule:
            if source not in modules:
                name = f"anygpu_{cache.key_of(source)}"
                modules[source] = session.load_module_from_source(name, source, f"{name}.slang")
            return modules[source]

        if shader.custom is not None:
            most = [device.info.limits.max_compute_thread_group_size[axis] for axis in range(3)]
            spirv.checked_group(shader, slang.to_spirv(shader.source), self._capabilities, most)
        sources = slang.modules_for(
            shader, self._access.target, self._modes, pins_waves=pins_waves(device)
        )
        parts = [module(source) for source in sources]
        program = session.link_program(parts, [parts[0].entry_point("run")])
        return SlangPyPipeline(program, device.create_compute_pipeline(program))

    def _release(self) -> None:
        for pipeline in list(self._live.values()):
            pipeline.release()
