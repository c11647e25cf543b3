"""`anygpu tune`: choose a model's kernels by timing them."""

import statistics

import anygpu
from anygpu.cli import console, options
from anygpu.cli.bench import times_of

_SECONDS = 1.0


def tune(
    model: options.Model,
    inputs: options.Inputs = None,
    sizes: options.Sizes = None,
    device: options.Device = "auto",
    precision: options.Precision = options.PrecisionName.MODEL,
    metacommands: options.Metacommands = True,
) -> None:
    """Time the kernels that could run a model on this GPU, and remember the fastest."""
    from rich.console import Console
    from rich.progress import Progress

    from anygpu.cli.samples import sample_inputs

    session = anygpu.Session(model, device, precision.value, metacommands=metacommands)
    feeds = sample_inputs(session, inputs, sizes)

    def latency() -> str:
        session.run(feeds)
        return console.duration(statistics.median(times_of(lambda: session.run(feeds), _SECONDS)))

    before, usual = latency(), session.report().dispatches
    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Tuning", total=None)
        session.tune(feeds, lambda done, total: bar.update(task, completed=done, total=total))
    after, tuned = latency(), session.report().dispatches

    console.say(f"Device   {console.device_of(session)}")
    console.say(f"Changed  {sum(x not in usual for x in tuned)} of {len(tuned)} dispatches")
    console.say(f"Median   {before} before, {after} after")
