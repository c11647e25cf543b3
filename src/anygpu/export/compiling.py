"""Compiles a program for each profile that can run it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from anygpu.backends.base import Capabilities, Feature, Shader
from anygpu.compiler.options import Options
from anygpu.errors import CompileError, UnsupportedError
from anygpu.export import device_tests, planning
from anygpu.export.device_tests import Test
from anygpu.export.planning import Planned
from anygpu.export.profiles import Profile
from anygpu.export.program import Program
from anygpu.export.shaders import Compiler
from anygpu.module.function import Function
from anygpu.module.module import Stage

# Without products for their matrix units, these would have the kernels of the next profile.
_ONLY_FOR_MATRICES = ("matrices-16x16x16", "matrices-8x16x16")


class Compiled(NamedTuple):
    profile: Profile
    needs: Capabilities
    stages: dict[Stage, Planned]
    tests: list[Test]

    @property
    def is_wide(self) -> bool:
        return self.profile.is_wide or not any(x.has_float16 for x in self.stages.values())

    def tested(self) -> list[Planned]:
        return [run.planned for x in self.tests for run in (x.run, x.rival) if run]


def shaders_in(function: Function) -> Iterator[Shader]:
    for each in (function, *function.packers.values()):
        for plan in each.plans:
            yield from plan.shaders.items


def _stages(
    program: Program, profile: Profile, device: Capabilities, compiler: Compiler
) -> dict[Stage, Planned]:
    stages = {}
    pitched = {x.repitch.stages[0] for x in (*program.inputs, *program.outputs) if x.repitch}
    for stage, traced in program.stages.items():
        if stage.outputs and (profile.shader_model or stage not in pitched):
            tuned = profile.tuned * (stage not in pitched)
            stages[stage] = planning.planned(
                traced, program.files, device, Options(), tuned, profile.is_wide
            )
            for shader in shaders_in(stages[stage].function):
                compiler.code(shader, profile.shader_model)
    return stages


def _compiled(program: Program, profile: Profile, compiler: Compiler) -> Compiled:
    """A device needs float64, and the features for integer products, only if the model does."""
    device = profile.capabilities
    try:
        stages = _stages(program, profile, device, compiler)
    except UnsupportedError as error:
        if Feature.INT64 not in device.features or Feature.FLOAT64 not in str(error):
            raise
        device = replace(device, features=device.features | {Feature.FLOAT64})
        stages = _stages(program, profile, device, compiler)
    if not any(x.has_integer_products for x in stages.values()):
        shapes = tuple(x for x in device.matrix_shapes if x.operand != "int8")
        device = replace(
            device, features=device.features - {Feature.INTEGER_DOT_PRODUCT}, matrix_shapes=shapes
        )
    variants = {variant for x in stages.values() for variant in x.variants}
    compiled = Compiled(profile, device, stages, [*device_tests.tests(device, variants)])
    for shader in (x for planned in compiled.tested() for x in shaders_in(planned.function)):
        compiler.code(shader, profile.shader_model)
    return compiled


def compile_all(
    program: Program, profiles: Sequence[Profile], compiler: Compiler, step: Callable[[], None]
) -> list[Compiled]:
    """A profile that cannot run the program is left out, with a note."""
    found, faults = list[Compiled](), dict[str, Exception]()
    with program.files or contextlib.nullcontext():
        for profile in profiles:
            is_idle = bool(found) and not any(x.variants for x in found[0].stages.values())
            if not (
                is_idle and profile.name in _ONLY_FOR_MATRICES and profiles[-1].name != profile.name
            ):
                try:
                    found.append(_compiled(program, profile, compiler))
                except UnsupportedError as error:
                    faults[profile.name] = error
            step()
    for compiled in [*found]:
        try:
            for planned in (*compiled.stages.values(), *compiled.tested()):
                for shader in shaders_in(planned.function):
                    compiler.code(shader, compiled.profile.shader_model).result()
        except CompileError as error:
            found.remove(compiled)
            faults[compiled.profile.name] = error
    if not found:
        raise next(iter(faults.values()))
    program.notes += [
        f"it has no profile {name}: {str(x).strip().splitlines()[0]}" for name, x in faults.items()
    ]
    return found
