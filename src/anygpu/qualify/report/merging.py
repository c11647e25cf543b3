"""Joins reports, each with its share of the installed base."""

import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path

from anygpu.errors import InputError
from anygpu.qualify.report import storage
from anygpu.qualify.report.schema import QualifyReport
from anygpu.qualify.report.summary import SHARE_SLACK


def parse_shares(arguments: Sequence[str]) -> list[tuple[Path, float | None]]:
    """Each is FILE or FILE=PERCENT. The shares come back as fractions."""
    parsed: list[tuple[Path, float | None]] = []
    for argument in arguments:
        name, _, text = argument.rpartition("=")
        if not name or os.path.exists(argument):
            parsed.append((Path(argument), None))
            continue
        try:
            percent = float(text.removesuffix("%"))
        except ValueError:
            percent = math.nan
        if not SHARE_SLACK < percent <= 100:
            raise InputError(
                f"the share of {name} must be a percentage above 0 and up to 100, but is {text!r}"
            )
        parsed.append((Path(name).expanduser(), percent / 100))

    given = [share for _, share in parsed if share is not None]
    if given and len(given) < len(parsed):
        bare = next(path for path, share in parsed if share is None)
        raise InputError(f"{bare} has no share: give one to every report, or to none")
    if sum(given) > 1 + SHARE_SLACK:
        raise InputError(f"the shares add up to {sum(given) * 100:g}%, which is more than 100%")
    if given and sum(given) <= 0.01 + SHARE_SLACK and not any("%" in x[-1:] for x in arguments):
        raise InputError("shares are percentages: write 40 for 40%, or 0.4% if that is meant")
    return parsed


def _conditions(report: QualifyReport) -> dict[str, str]:
    """What must agree for results to be comparable."""
    return {
        "model": f"SHA-256 {report.model.sha256}",
        "precision": report.precision,
        "size of inputs": ", ".join(sorted(f"{x.name} {x.shape}" for x in report.inputs)),
    }


def merge(sources: Sequence[tuple[Path, float | None]]) -> QualifyReport:
    """Reports without shares count equally. The machines of a merged report divide its share."""
    reports = [storage.read(path) for path, _ in sources]
    first, wanted = sources[0][0], _conditions(reports[0])
    machines = []
    for number, ((path, share), report) in enumerate(zip(sources, reports, strict=True)):
        if any(path.samefile(earlier) for earlier, _ in sources[:number]):
            raise InputError(f"the report {path} is given twice")
        for what, value in _conditions(report).items():
            if value != wanted[what]:
                raise InputError(
                    f"{path} is for a different {what} ({value}) than {first} ({wanted[what]})"
                )
        total = sum(machine.share for machine in report.machines)
        scale = 1 / len(sources) if share is None else share / total
        machines += [dataclasses.replace(x, share=x.share * scale) for x in report.machines]
    return dataclasses.replace(reports[0], machines=machines)
