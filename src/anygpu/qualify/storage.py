"""Reports as JSON: writing the current version, and checking and reading every version."""

import dataclasses
import json
from pathlib import Path

import msgspec

from anygpu.errors import InputError
from anygpu.qualify.report import Report
from anygpu.qualify.summary import SHARE_SLACK, summarise

FORMAT = "anygpu-qualify"
VERSION = 1


def to_json(report: Report) -> str:
    stored = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(report)}
    stored["summary"] = dataclasses.asdict(summarise(report))
    return json.dumps(stored, indent=1, allow_nan=False) + "\n"


def _check(report: Report) -> None:
    shares = [machine.share for machine in report.machines]
    if not shares:
        raise ValueError("it has no machines")
    if min(shares) <= 0 or sum(shares) > 1 + SHARE_SLACK:
        raise ValueError("the machines' shares must be above 0, and add up to at most 1")
    for machine in report.machines:
        for result in machine.results:
            if result.status == "ran" and None in (result.timing, result.check, result.fallbacks):
                raise ValueError(f"{result.contender.id} ran, but lacks timing, check or fallbacks")


def read(path: Path) -> Report:
    try:
        stored = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the report {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"the report {path} is damaged, or is not JSON: {error}") from None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise InputError(f"{path} is not a report of `anygpu qualify`")
    version = stored.get("version")
    if type(version) is int and version > VERSION:
        raise InputError(
            f"the report {path} has format version {version}, and this anygpu reads up to "
            f"{VERSION}: upgrade anygpu"
        )
    try:
        if type(version) is not int or version < 1:
            raise ValueError("its version must be a whole number from 1")
        report = msgspec.convert(stored, Report)
        _check(report)
    except (msgspec.ValidationError, ValueError) as damage:
        raise InputError(f"the report {path} is damaged: {damage}") from None
    return report
