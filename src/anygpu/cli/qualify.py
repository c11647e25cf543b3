"""`anygpu qualify` and `anygpu merge`: evidence that a model works on other people's machines."""

import copy
import dataclasses
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import anygpu
from anygpu.cli import console, options
from anygpu.errors import InputError

if TYPE_CHECKING:
    from anygpu.qualify.report.schema import QualifyReport

_WRONG, _BROKEN = 3, 4
_LONGEST_SECONDS = 86_400

Json = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Write a report that can be merged.")
]
Html = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Write a page with charts.")
]


def _files_and_made_up(
    arguments: Sequence[str], inputs: Sequence["anygpu.TensorInfo"]
) -> tuple[list[Path], list[str]]:
    """The files that the arguments name, and the inputs that none of them fills."""
    from anygpu.cli.arrays import read_npz
    from anygpu.cli.inputs import find_sources

    sources = find_sources(arguments, inputs)
    unnamed = [x.path for x in sources if x.name is None]
    archives = [path for path in unnamed if path.suffix.lower() == ".npz"]
    named = {x.name for x in sources}.union(*map(read_npz, archives))
    rest = [x.name for x in inputs if x.name not in named]
    return [x.path for x in sources], rest[len(unnamed) - len(archives) :]


def _samples(
    session: "anygpu.Session",
    arguments: Sequence[str],
    sizes: Sequence[str] | None,
    made_up: Sequence[str],
) -> dict[str, Any]:
    """Only numbers can be made up there, so strings pass as numbers to get their shapes."""
    import numpy as np

    from anygpu.cli.samples import sample_inputs

    texts = [x.name for x in session.inputs if x.name in made_up and x.dtype == np.dtype(object)]
    if texts:
        session = copy.copy(session)
        session.inputs = tuple(
            dataclasses.replace(x, dtype=np.dtype(np.int64)) if x.name in texts else x
            for x in session.inputs
        )
    feeds = sample_inputs(session, arguments, sizes)
    return feeds | {name: feeds[name].astype(str) for name in texts}


def _say_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        console.say("  ".join(map(str.ljust, row, widths)))


def _publish(report: "QualifyReport", json: Path | None, html: Path | None) -> None:
    from anygpu.qualify.render import page
    from anygpu.qualify.report import storage

    for path, render in ((json, storage.to_json), (html, page.to_html)):
        if path is not None:
            storage.write(path, render(report))
            console.say(f"Wrote {path}")


def qualify(
    model: options.Model,
    inputs: options.Inputs = None,
    json: Json = None,
    html: Html = None,
    sizes: options.Sizes = None,
    precision: options.Precision = options.PrecisionName.MODEL,
    seconds: Annotated[float, typer.Option(help="How long to time each contender.")] = 2.0,
    timeout: Annotated[
        float, typer.Option(help="Seconds that one step may take before it counts as a hang.")
    ] = 300.0,
) -> None:
    """Try a model on every device and provider: is it right, how fast, and all on the GPU?"""
    from anygpu.onnx.model import Model
    from anygpu.qualify import machine
    from anygpu.qualify.reference.subject import Subject
    from anygpu.qualify.render import wording
    from anygpu.qualify.report import storage

    if not 0 <= seconds < math.inf:
        raise InputError(f"--seconds must be 0 or more, but is {seconds}")
    if not 0 < timeout <= _LONGEST_SECONDS:
        raise InputError(f"--timeout must be above 0 and at most a day, but is {timeout}")
    with tempfile.TemporaryDirectory(prefix="anygpu-", ignore_cleanup_errors=True) as folder:
        subject = Subject(Model(model), Path(folder))
        session = anygpu.Session(subject.path, "cpu")  # this process must load no driver
        sources, made_up = _files_and_made_up(inputs or [], session.inputs)
        storage.check_destinations([x for x in (json, html) if x], [*subject.files, *sources])
        feeds = _samples(session, inputs or [], sizes, made_up)
        del session
        report = machine.qualify(
            subject,
            feeds,
            made_up,
            precision=precision.value,
            seconds=seconds,
            timeout=timeout,
            progress=lambda x: console.note(f"trying {x.id}, {x.name}"),
        )

    [found] = report.machines
    rows = [[x.contender.id, *wording.cells(x)] for x in found.results]
    _say_table([["Contender", *wording.HEADINGS], *rows])
    console.say(f"Reference: {found.reference}")
    for result in found.results:
        for line in wording.findings(result):
            console.say(f"{result.contender.id}: {line}")
    for note in found.notes:
        console.warn(note)
    _publish(report, json, html)
    if any(x.wrong for x in found.results):
        raise typer.Exit(_WRONG)
    if any(x.broken for x in found.results) or not any(x.sound for x in found.results):
        raise typer.Exit(_BROKEN)


def merge(
    reports: Annotated[
        list[str],
        typer.Argument(
            metavar="REPORT=SHARE",
            help="Files of `qualify --json`, each with its percentage of the installed base. "
            "Without shares they count equally.",
        ),
    ],
    json: Json = None,
    html: Html = None,
) -> None:
    """Merge reports of `qualify` into the share of users covered, and the latency by vendor."""
    from anygpu.qualify.render import wording
    from anygpu.qualify.report import merging, storage
    from anygpu.qualify.report.summary import OUTCOMES, summarise

    sources = merging.parse_shares(reports)
    storage.check_destinations([x for x in (json, html) if x], [path for path, _ in sources])
    report = merging.merge(sources)
    summary = summarise(report)
    for outcome, share in summary.outcomes.items():
        if share or outcome == "covered":
            console.say(f"{OUTCOMES[outcome]}: {wording.percent(share)}")
    rows = [[x.vendor, x.backend, *wording.latency_cells(x)] for x in summary.latency]
    _say_table([["Vendor", "Backend", *wording.LATENCY_HEADINGS], *rows])
    _publish(report, json, html)
    if any(x.wrong for machine in report.machines for x in machine.results):
        console.error("a report holds a wrong result")
        raise typer.Exit(_WRONG)
