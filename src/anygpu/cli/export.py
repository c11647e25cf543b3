"""`anygpu export`: write models as C, to run them with no Python."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import anygpu
from anygpu.cli import console, image_options, options
from anygpu.cli.options import repeated
from anygpu.errors import InputError

if TYPE_CHECKING:
    from anygpu.export.profiles import Profile
    from anygpu.export.program import Program, Settings


def export(
    models: Annotated[list[str], typer.Argument(metavar="MODEL", help="ONNX files.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where to write the project.")
    ],
    sizes: Annotated[
        list[str] | None,
        repeated(
            "--size", "NAME=LOW..HIGH", "A size's range, or an input's: image=1x3x32..640x32..640."
        ),
    ] = None,
    precision: options.Precision = options.PrecisionName.MODEL,
    carried: Annotated[
        list[str] | None,
        repeated("--carry", "OUTPUT=INPUT", "State that stays on the GPU: 'present.*=past.*'."),
    ] = None,
    pictures: Annotated[
        list[str] | None,
        repeated("--picture", "NAME=FORMAT", "An input or an output as pixels: image=rgba8."),
    ] = None,
    profiles: Annotated[
        list[str] | None,
        repeated("--profile", "NAME", "A class of GPU, such as float16 or floor. By default, all."),
    ] = None,
    targets: Annotated[
        list[str] | None,
        repeated(
            "--build",
            "TARGET",
            "Also make the library: win-x64, win-arm64, linux-x64 or linux-arm64.",
        ),
    ] = None,
    pixel_range: image_options.Range = None,
    mean: image_options.Mean = None,
    std: image_options.Std = None,
    channels: image_options.Channels = None,
    resize: image_options.Size = None,
    multiple: image_options.Multiple = 1,
    fit: image_options.Fit = image_options.FitName.STRETCH,
    output_range: image_options.OutputRange = None,
    output_mean: image_options.OutputMean = None,
    output_std: image_options.OutputStd = None,
    output_channels: image_options.OutputChannels = None,
) -> None:
    """Write models as a C project, which runs them on Vulkan and Direct3D 12 with no Python."""
    from anygpu.backends import slang
    from anygpu.export import build, project
    from anygpu.export.names import name_of
    from anygpu.export.program import Settings

    if slang.library_path() is None:
        raise InputError("exporting needs the shader compiler: install the package slangpy")
    build.check(targets or ())
    chosen = _profiles(profiles or ())
    images = image_options.format_of(pixel_range, mean, std, channels, resize, multiple, fit)
    apart = image_options.output_arguments(
        images, output_range, output_mean, output_std, output_channels
    )
    stated = None if images == anygpu.ImageFormat() else images
    if (stated or apart) and not pictures:
        raise InputError("the options for pictures apply only to what --picture names")
    names = {name_of(model).lower(): model for model in models}
    if len(names) < len(set(models)):
        raise InputError("two of the models would have the same name in C; rename one")

    settings = Settings(precision.value, images=stated, **apart)
    programs = _programs([*names.values()], settings, sizes or [], carried or [], pictures or [])
    project.check(output, [*programs])
    for name, program in programs.items():
        _add(output, name, program, chosen)
        for note in dict.fromkeys(program.notes):
            console.note(f"{name}: {note}")
        console.say(f"Wrote {name}_model to {output / name}.h, and its weights to {name}.weights")
    for target in dict.fromkeys(targets or ()):
        library = build.library(output, next(iter(programs)), target)
        console.say(f"Built {library}, {library.stat().st_size / 1e6:.1f} MB")


def _profiles(names: Sequence[str]) -> list["Profile"]:
    from anygpu.export import profiles, shaders

    wanted = profiles.named(names)
    if not any(x.shader_model for x in wanted) or shaders.has_dxc():
        return wanted
    reason = "DXC, which compiles DXIL, was not found; anygpu has it on Windows on x64"
    if names:
        raise InputError(f"a profile of Direct3D 12 cannot be exported: {reason}")
    console.note(f"this export is for Vulkan alone, and not for Direct3D 12: {reason}")
    return [x for x in wanted if not x.shader_model]


def _pair(option: str, form: str, argument: str) -> tuple[str, str]:
    first, _, second = argument.rpartition("=")
    if not first or not second:
        raise InputError(f"{option} takes {form}, not {argument!r}")
    return first, second


def _matches(argument: str, outputs: Sequence[str]) -> Iterator[tuple[str, str]]:
    """A star stands for the same text on both sides."""
    output, input = _pair("--carry", "OUTPUT=INPUT", argument)
    pattern = "(.*)".join(map(re.escape, output.split("*", 1)))
    for match in filter(None, (re.fullmatch(pattern, name, re.DOTALL) for name in outputs)):
        yield match[0], input.replace("*", match[1], 1) if match.groups() else input


def _programs(
    models: Sequence[str],
    settings: "Settings",
    sizes: list[str],
    carried: list[str],
    pictures: list[str],
) -> dict[str, "Program"]:
    """An option applies to each model that has what it names, and one of them must."""
    from anygpu.cli.samples import parse_ranges
    from anygpu.export.names import name_of
    from anygpu.export.pictures import FORMATS
    from anygpu.export.program import Model
    from anygpu.onnx.loading import LoadedModel
    from anygpu.session.samples import names_of

    formats: dict[str, Any] = dict(_pair("--picture", "NAME=FORMAT", x) for x in pictures)
    if unknown := [x for x in formats.values() if x not in FORMATS]:
        raise InputError(f"--picture takes one of {', '.join(FORMATS)}, not {unknown[0]!r}")
    loaded = {name_of(model): LoadedModel(model, None, None) for model in models}
    outputs = {name: [x.name for x in each.interface.outputs] for name, each in loaded.items()}
    ports = {name: [*each.interface.required, *outputs[name]] for name, each in loaded.items()}
    for name in formats.keys() - set().union(*ports.values()):
        raise InputError(f"--picture: there is no input or output {name!r}")
    for argument in carried:
        if not any(any(_matches(argument, x)) for x in outputs.values()):
            raise InputError(f"--carry: no output matches {argument!r}")

    opened = {}
    for name, each in loaded.items():
        own = {k: FORMATS[x] for k, x in formats.items() if k in ports[name]}
        pairs = dict(pair for argument in carried for pair in _matches(argument, outputs[name]))
        opened[name] = Model(each, settings._replace(carried=pairs, pictures=own))
    ranges = parse_ranges(sizes, [info for model in opened.values() for info in model.inputs])
    return {
        name: model.program({k: x for k, x in ranges.items() if k in names_of(model.inputs)})
        for name, model in opened.items()
    }


def _add(folder: Path, name: str, program: "Program", profiles: Sequence["Profile"]) -> None:
    from rich.console import Console
    from rich.progress import Progress

    from anygpu.export import project

    with Progress(
        console=(terminal := Console(stderr=True)), transient=True, disable=not terminal.is_terminal
    ) as progress:
        task = progress.add_task(f"Compiling {name}", total=len(profiles) + 1)
        project.add(folder, name, program, profiles, lambda: progress.advance(task))
