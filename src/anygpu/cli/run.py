"""`anygpu run`: run a model on files."""

import os
import time
from pathlib import Path
from typing import Annotated

import typer

import anygpu
from anygpu.cli import image_options, options
from anygpu.errors import InputError


def run(
    model: options.Model,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="INPUT",
            help="Images, .npy or .npz files, or one folder of them: "
            "in the model's order, or as NAME=FILE.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="An image, a .npy file, or a .npz file for several outputs. "
            "For a folder of inputs, a folder.",
        ),
    ] = None,
    suffix: Annotated[
        str | None,
        typer.Option("--format", help="The suffix of the files in an output folder, such as jpg."),
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(help="Print the top classes, by the names in this file.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="How many classes to print.")] = 5,
    pixel_range: image_options.Range = None,
    mean: image_options.Mean = None,
    std: image_options.Std = None,
    channels: image_options.Channels = None,
    size: image_options.Size = None,
    multiple: image_options.Multiple = 1,
    fit: image_options.Fit = image_options.FitName.STRETCH,
    output_range: image_options.OutputRange = None,
    output_mean: image_options.OutputMean = None,
    output_std: image_options.OutputStd = None,
    output_channels: image_options.OutputChannels = None,
    device: options.Device = "auto",
    precision: options.Precision = options.PrecisionName.MODEL,
    fallback: options.Fallback = True,
    metacommands: options.Metacommands = True,
) -> None:
    """Run a model on files, and say which device did it and how fast."""
    from anygpu.cli.inputs import find_sources
    from anygpu.cli.jobs import Jobs
    from anygpu.cli.labels import read_labels
    from anygpu.cli.outputs import check_destination, destinations

    if output is None and labels is None:
        raise typer.BadParameter("give -o for the results, or --labels to print the top classes")
    images = image_options.format_of(pixel_range, mean, std, channels, size, multiple, fit)
    apart = image_options.output_arguments(
        images, output_range, output_mean, output_std, output_channels
    )
    names = None if labels is None else read_labels(labels)

    started = time.perf_counter()
    session = anygpu.Session(
        model, device, precision.value, fallback, metacommands, images=images, **apart
    )
    loading = time.perf_counter() - started

    jobs = Jobs(
        session, [*session._model.files.paths.values(), *filter(None, [labels])], names, top
    )
    sources = find_sources(inputs or [], session.inputs)
    folders = [source for source in sources if os.path.isdir(source.path)]
    if len(folders) > 1:
        raise InputError(f"only one input can be a folder, but {folders[1].path} is a second")
    if folders:
        raise typer.Exit(0 if jobs.each(sources, folders[0], output, suffix) else 1)

    if suffix is not None:
        raise InputError("--format is for a folder of inputs; a file's name gives its format")
    if output is not None:
        check_destination(output)
    if names is not None and destinations(session.outputs, output):
        raise InputError(f"--labels needs scores, which {output} cannot hold; use a .npy file")
    jobs.one(sources, output, loading)
