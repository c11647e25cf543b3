"""`anygpu precompile`: write the shaders that models need, to run them with no compiler."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import anygpu
from anygpu.cli import console, image_options, options
from anygpu.cli.options import repeated
from anygpu.errors import InputError

if TYPE_CHECKING:
    from anygpu.precompile.search import Found, Task
    from anygpu.session.samples import Ranged

_MOST_PROCESSES = 8  # each holds a model


def precompile(
    models: Annotated[list[str], typer.Argument(metavar="MODEL", help="ONNX files.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where to add the shaders.")
    ],
    precisions: Annotated[
        list[options.PrecisionName] | None,
        typer.Option("--precision", help="What the sessions will ask for. By default, both."),
    ] = None,
    sizes: Annotated[
        list[str] | None,
        repeated("--size", "NAME=SIZE", "A size or a range that will be used: length=1..512."),
    ] = None,
    fixed: Annotated[
        list[str] | None, repeated("--fix", "NAME=N", "A size that the sessions fix.")
    ] = None,
    batch: Annotated[int | None, typer.Option(help="The batch size that the sessions fix.")] = None,
    profiles: Annotated[
        list[str] | None,
        repeated("--profile", "NAME", "A class of GPU, such as float16 or floor. By default, all."),
    ] = None,
    pictures: Annotated[
        bool, typer.Option(help="Also for pictures in and out, as well as for arrays.")
    ] = True,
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
    """Write the shaders that models need on any GPU and at any size."""
    from anygpu.backends import precompiled, slang
    from anygpu.backends.profiles import PROFILES
    from anygpu.precompile.search import Task

    if slang.library_path() is None:
        raise InputError("precompiling needs the shader compiler: install the package slangpy")
    if unknown := [name for name in profiles or () if name not in PROFILES]:
        raise InputError(f"--profile takes one of {', '.join(PROFILES)}, not {unknown[0]!r}")
    images = image_options.format_of(pixel_range, mean, std, channels, resize, multiple, fit)
    apart = image_options.output_arguments(
        images, output_range, output_mean, output_std, output_channels
    )
    common = {"images": None if images == anygpu.ImageFormat() else images, "batch": batch, **apart}
    tasks = []
    for model in dict.fromkeys(models):
        settings, shapes = _settings(model, common, sizes or [], fixed or [])
        for precision in dict.fromkeys(precisions or options.PrecisionName):
            chosen = {**settings, "precision": precision.value}
            tasks += [Task(model, x, chosen, shapes, pictures) for x in profiles or PROFILES]
    precompiled.add(
        output, {}, (), {}
    )  # a folder that cannot be written is refused before the work

    shaders: dict[str, bytes] = {}
    metacommands: dict[str, list[str]] = {}
    kernels: set[str] = set()
    notes: dict[str, None] = {}
    for task, found in zip(tasks, _compiled(tasks), strict=True):
        shaders |= found.shaders
        kernels |= found.kernels
        metacommands.setdefault(task.profile, []).extend(found.metacommands)
        notes |= dict.fromkeys(f"{task.model}: {note}" for note in found.notes)
    precompiled.add(output, shaders, kernels, metacommands)
    for note in notes:
        console.note(note)
    megabytes = sum(map(len, shaders.values())) / 1e6
    console.say(f"Wrote {len(shaders)} shaders, {megabytes:.1f} MB, to {output}")


def _settings(
    model: str, common: dict[str, Any], sizes: Sequence[str], fixed: Sequence[str]
) -> tuple[dict[str, Any], "Ranged"]:
    """A session's options, and the shapes that were named."""
    from anygpu.cli.samples import parse_ranges, parse_sizes

    inputs = anygpu.Session(model, "cpu", **common).inputs
    numbers = {name: shape[0] for name, shape in parse_sizes(fixed, inputs).items()}
    return {**common, "sizes": numbers or None}, parse_ranges(sizes, inputs)


def _compiled(tasks: Sequence["Task"]) -> Iterator["Found"]:
    """In processes, since Python plans and Slang compiles on one core each."""
    import multiprocessing

    from rich.console import Console
    from rich.progress import track

    from anygpu.precompile.search import compiled

    count = min(len(tasks), os.cpu_count() or 1, _MOST_PROCESSES)
    shown: dict[str, Any] = {"console": Console(stderr=True), "transient": True}
    if count == 1:
        yield from track(map(compiled, tasks), "Compiling", len(tasks), **shown)
        return
    with multiprocessing.get_context("spawn").Pool(count) as pool:
        yield from track(pool.imap(compiled, tasks), "Compiling", len(tasks), **shown)
