"""`anygpu profile`: where a model's time on the GPU goes."""

from pathlib import Path
from typing import Annotated

import typer

import anygpu
from anygpu import files
from anygpu.cli import console, options
from anygpu.errors import InputError


def profile(
    model: options.Model,
    inputs: options.Inputs = None,
    sizes: options.Sizes = None,
    trace: Annotated[
        Path | None,
        typer.Option(help="Where to write the trace for Perfetto. By default, MODEL.trace.json."),
    ] = None,
    device: options.Device = "auto",
    precision: options.Precision = options.PrecisionName.MODEL,
    metacommands: options.Metacommands = True,
) -> None:
    """Time each dispatch of a model, and compare it with the most that the GPU can do."""
    from anygpu.cli import profile_report
    from anygpu.cli.inputs import find_sources
    from anygpu.cli.samples import sample_inputs
    from anygpu.runtime.profiling import ceilings

    session = anygpu.Session(model, device, precision.value, metacommands=metacommands)
    trace = trace or Path(f"{Path(model).stem}.trace.json")
    if trace.exists() and trace.suffix != ".json":
        raise InputError(f"{trace} exists and is no .json file, so the trace will not replace it")
    sources = [source.path for source in find_sources(inputs or [], session.inputs)]
    files.check_overwrites([trace], [*session._model.files.paths.values(), *sources])
    feeds = sample_inputs(session, inputs, sizes)
    session.run(feeds)
    dispatches = session.profile(feeds)
    limits = ceilings.measure(session.device, {dispatch.operands for dispatch in dispatches})

    for line in profile_report.table(dispatches, limits):
        console.say(line)
    console.say(f"Device    {console.device_of(session)}")
    with files.replacing(trace) as file:
        file.write(profile_report.trace(dispatches, limits, session.device.info.name).encode())
    console.say(f"Trace     {trace}, for ui.perfetto.dev")
